data: {name: idx, dataset: fashion_mnist_sample}
model: {name: cnn}
batch: {per_rank: 32, reference: 32}
train: {duration: 12 epochs}
optimizer: {name: sgd, lr: 0.0125, momentum: 0.9}
schedule: {name: cosine, warmup: 25%}
eval: {every: 3 epochs}
log: {every: 1 epochs}
