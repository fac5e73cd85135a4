data: {name: "tabular:customers"}
model: {name: "tabular:build"}
batch: {per_rank: 32, reference: 64}
train: {duration: 30 epochs}
optimizer: {name: adamw, lr: 0.01}
eval:
  metrics: {auc: {name: "keras.metrics:AUC", from_logits: true, head: leaves}}
  best: max auc
  patience: 3
log: {every: 1 epochs}
