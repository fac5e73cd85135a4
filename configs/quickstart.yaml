# make train
# About 89% on the shipped sample of Fashion-MNIST, within half a minute on 2 cores (docs/results.md).
# The warm-up is long so that it still has enough updates on 8 ranks.
data: {name: idx, dataset: fashion_mnist_sample}
model: {name: cnn}
batch: {per_rank: 32, reference: 32}
train: {duration: 12 epochs}
optimizer: {name: sgd, lr: 0.0125, momentum: 0.9}
schedule: {name: cosine, warmup: 25%}
eval: {every: 3 epochs}
log: {every: 1 epochs}
