# sbatch -N 8 --gpus-per-node=8 launch/slurm.sbatch configs/imagenet_resnet50.yaml data.path=FOLDER_FROM_DISTAMP_PACK
# Not run to the end. This is the linear-scaling recipe of Goyal et al. 2017, who report 76.3% up to a batch of 8,192.
# They had 32 images on each GPU, which batch norm sees; for the same, pass batch.per_rank=32 batch.accumulate=4.
# Their warm-up starts from a rate of 0.1, and this one from zero.
# For the records of TensorFlow's own ImageNet script, add data.label_offset=1.
data: {name: tfrecord, path: data/imagenet, size: 224, augment: [resized_crop, flip, normalize]}
model: {name: resnet50}
batch: {per_rank: 128, reference: 256}
train: {duration: 90 epochs}
optimizer: {name: sgd, lr: 0.1, momentum: 0.9, nesterov: true, weight_decay: 1e-4}
schedule: {name: step, milestones: [30 epochs, 60 epochs, 80 epochs], warmup: 5 epochs}
log: {every: 100 steps}
