# launch/local.sh configs/synthetic_googlenet.yaml --benchmark
# Not run on a GPU. With 7M parameters and many small convolutions, it times the device. It needs no files.
base: synthetic_alexnet.yaml
model: {name: googlenet}
batch: {per_rank: 128}
