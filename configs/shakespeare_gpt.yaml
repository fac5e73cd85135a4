# launch/local.sh configs/shakespeare_gpt.yaml data.path=shakespeare.txt
# A test loss below 1.8 nats a character on Tiny Shakespeare, in a minute on 2 cores with native bf16 (docs/results.md).
data: {name: text, path: shakespeare.txt, context: 64}
task: {name: language_model}
model: {name: gpt, depth: 4, width: 128, heads: 4}
batch: {per_rank: 8, reference: 16}
train: {duration: 2 epochs}
optimizer: {name: adamw, lr: 0.002, beta_2: 0.99, weight_decay: 0.1, clip_norm: 1}
schedule: {name: cosine, warmup: 5%, end: 0.05}
log: {every: 200 steps}
