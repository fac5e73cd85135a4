data: {name: "tagging:sentences"}
model: {name: "tagging:build"}
batch: {per_rank: 16, reference: 32}
train: {duration: 3 epochs}
optimizer: {name: adamw, lr: 0.01}
