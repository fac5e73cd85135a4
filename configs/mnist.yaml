# launch/local.sh configs/mnist.yaml
# Not run to the end. It downloads 12 MB once; without a network, add data.path=FOLDER_OF_THE_FOUR_FILES.
data: {name: idx, dataset: mnist, augment: {crop: 2}}
model: {name: cnn, dropout: 0.2}
batch: {per_rank: 64, reference: 128}
train: {duration: 6 epochs}
optimizer: {name: sgd, lr: 0.05, momentum: 0.9, nesterov: true, weight_decay: 5e-4}
schedule: {name: cosine, warmup: 15%}
log: {every: 1 epochs}
