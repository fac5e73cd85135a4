# launch/local.sh configs/cifar10_resnet.yaml
# Not run to the end. This is the recipe of He et al. 2016, who report 91.25%.
base: cifar10_cnn.yaml
data: {augment: {crop: 4}}
task: {label_smoothing: 0}
model: {name: resnet20}
train: {duration: 64000 steps}
optimizer: {nesterov: false, weight_decay: 1e-4}
schedule: {name: step, milestones: [32000 steps, 48000 steps], warmup: 5 epochs}
