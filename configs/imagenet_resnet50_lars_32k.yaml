# sbatch -N 32 --gpus-per-node=8 launch/slurm.sbatch configs/imagenet_resnet50_lars_32k.yaml data.path=FOLDER_FROM_DISTAMP_PACK
# Not run to the end. The rate and the warm-up of tensorflow/tpu's ResNet (lars_util.py) for a global batch of 32,768.
base: imagenet_resnet50_lars.yaml
batch: {reference: 32768}
optimizer: {lr: 32}
schedule: {warmup: 14 epochs}
