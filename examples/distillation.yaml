data: {name: idx, dataset: fashion_mnist_sample}
model: {name: mlp, hidden: [128]}
batch: {per_rank: 32, reference: 64}
train: {duration: 10 epochs}
optimizer: {name: adamw, lr: 0.002}
eval: {every: 2 epochs}
log: {every: 1 epochs}
