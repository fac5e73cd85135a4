# launch/local.sh configs/finetune_lora.yaml data.path=prompts.jsonl
# DistilGPT-2 with LoRA on the columns prompt and answer. It needs the extra `hub`; docs/fine-tuning.md has its result.
data: {name: prompts, path: prompts.jsonl}
task: {name: language_model}
model: {name: keras_hub, preset: "hf://distilbert/distilgpt2", lora_rank: 4, length: 128}
batch: {per_rank: 8, reference: 16}
train: {duration: 2 epochs}
optimizer: {name: adamw, lr: 0.002, clip_norm: 1}
schedule: {name: cosine, warmup: 10%}
log: {every: 10 steps}
