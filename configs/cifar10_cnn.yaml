# launch/local.sh configs/cifar10_cnn.yaml
# Over 85%, in about six minutes on 2 cores with native bf16, from JPEG copies of the images (docs/results.md).
# It downloads 170 MB once. For a folder of images, add data.name=image_folder data.path=FOLDER data.size=32.
data:
  name: cifar
  augment: {flip: true, crop: 2, normalize: {mean: [0.491, 0.482, 0.447], std: [0.247, 0.243, 0.262]}}
task: {name: classification, label_smoothing: 0.1}
model: {name: cnn, widths: [32, 64, 128], depth: 2, hidden: 0}
batch: {per_rank: 64, reference: 128}
train: {duration: 16 epochs}
optimizer: {name: sgd, lr: 0.1, momentum: 0.9, nesterov: true, weight_decay: 5e-4}
schedule: {name: polynomial, power: 1, warmup: 20%}
eval: {every: 4 epochs}
log: {every: 1 epochs}
