# launch/local.sh configs/synthetic_alexnet.yaml --benchmark
# Not run on a GPU. With 61M parameters and little arithmetic, it times the exchange. It needs no files.
data: {name: synthetic, size: 224, classes: 1000, examples: 1281167, test_examples: 256}
model: {name: alexnet}
batch: {per_rank: 256, reference: 256}
train: {duration: 1 epochs}
optimizer: {name: sgd, lr: 0.005, weight_decay: 5e-4, scaling: none}
