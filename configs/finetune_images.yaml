# launch/local.sh configs/finetune_images.yaml data.path=photos
# ResNet-18 from ImageNet, with a new head. It needs the extra `hub`; docs/fine-tuning.md has its result.
data: {name: image_folder, path: photos, size: 224, augment: {flip: true}}
model: {name: keras_hub, preset: "hf://timm/resnet18.a1_in1k", resize: false}
batch: {per_rank: 16, reference: 32}
train: {duration: 3 epochs}
optimizer:
  name: adamw
  lr: 0.0003
  weight_decay: 0.01
  groups: [{match: ^predictions/, lr_factor: 10}]
schedule: {name: cosine, warmup: 10%}
log: {every: 10 steps}
