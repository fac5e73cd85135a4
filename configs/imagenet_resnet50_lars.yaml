# sbatch -N 16 --gpus-per-node=8 launch/slurm.sbatch configs/imagenet_resnet50_lars.yaml data.path=FOLDER_FROM_DISTAMP_PACK
# Not run to the end. LARS (You et al. 2017) is for global batches above 8,192, where plain SGD falls behind.
# The rate and the warm-up are those of tensorflow/tpu's ResNet (lars_util.py) for 16,384, which the command above makes.
# That source tunes each batch on its own, so take imagenet_resnet50_lars_32k.yaml for 32,768.
base: imagenet_resnet50.yaml
task: {name: classification, label_smoothing: 0.1}
batch: {reference: 16384}
optimizer: {name: lars, lr: 25, trust: 0.001, scaling: sqrt}
schedule: {name: polynomial, power: 2, warmup: 5 epochs}
log: {every: 20 steps}
