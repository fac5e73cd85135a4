data: {name: "segmentation:shapes", augment: {flip: true, crop: 2, cutmix: 1}}
model: {name: "segmentation:build"}
task: {name: classification, ignore_label: 255}
batch: {per_rank: 8, reference: 16}
train: {duration: 8 epochs}
optimizer: {name: adamw, lr: 0.01}
eval:
  metrics: {miou: {name: "keras.metrics:MeanIoU", num_classes: 3}}
  best: max miou
