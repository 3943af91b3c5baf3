# Appendix D.2 of Collier et al. 2022. Momentum, batch size and warm-up are those of the authors' released code.
backbone: {name: resnet50, pretrained: false}
image_size: 224
augment: crop-flip
crop_fraction: centre
batch_size: 256
# The paper's penalty of 0.0001 Σw² has twice that gradient.
optimizer: {name: sgd, lr: 0.1, momentum: 0.9, nesterov: true, weight_decay: 0.0002}
schedule: {name: step, milestones: [30, 60, 80], factor: 0.1, warmup_epochs: 5}
head_schedule: same
head_start: random
calibrate: false
epochs: 90
select: last
