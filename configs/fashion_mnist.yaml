# horovodrun -np 2 python train.py configs/fashion_mnist.yaml
# Over 93% on the full set, in two minutes on 2 cores with native bf16 (docs/results.md).
# It downloads 31 MB once. Without a network, add data.path=FOLDER_OF_THE_FOUR_FILES.
data: {name: idx, dataset: fashion_mnist, augment: {flip: true, crop: 1}}
task: {name: classification, label_smoothing: 0.1}
model: {name: cnn, widths: [16, 32, 64], depth: 2, hidden: 0, dropout: 0.1}
batch: {per_rank: 64, reference: 128}
train: {duration: 14 epochs}
optimizer: {name: sgd, lr: 0.1, momentum: 0.9, nesterov: true, weight_decay: 5e-4}
schedule: {name: cosine, warmup: 15%}
eval: {every: 2 epochs}
log: {every: 1 epochs}
