# sbatch -N 32 launch/slurm.sbatch configs/imagenet_resnet50_lars.yaml data.path=FOLDER_FROM_DISTAMP_PACK
# Not run to the end. LARS (You et al. 2017) is for global batches from 8,192 to 32,768, where plain SGD falls behind.
base: imagenet_resnet50.yaml
task: {name: classification, label_smoothing: 0.1}
batch: {reference: 8192}
optimizer: {name: lars, lr: 10, trust: 0.001, scaling: sqrt}
schedule: {name: polynomial, power: 2, warmup: 10 epochs}
log: {every: 20 steps}
