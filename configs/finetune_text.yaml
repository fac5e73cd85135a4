# launch/local.sh configs/finetune_text.yaml data.path=texts.csv
# DistilBERT on the columns text and label. It needs the extra `hub`; docs/fine-tuning.md has its result.
data: {name: labelled_text, path: texts.csv}
model: {name: keras_hub, preset: "hf://distilbert/distilbert-base-uncased", length: 128}
batch: {per_rank: 16, reference: 32}
train: {duration: 2 epochs}
optimizer: {name: adamw, lr: 0.00005, weight_decay: 0.01, clip_norm: 1}
schedule: {name: polynomial, power: 1, warmup: 10%}
log: {every: 10 steps}
