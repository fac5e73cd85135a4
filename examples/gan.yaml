data: {name: idx, dataset: fashion_mnist_sample}
batch: {per_rank: 32, reference: 64}
train: {duration: 20 epochs}
optimizer: {name: adamw, lr: 0.0005, beta_1: 0.5}
schedule: {name: constant, warmup: 0}
eval: {every: 5 epochs}
log: {every: 1 epochs}
