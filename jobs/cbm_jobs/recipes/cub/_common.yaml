# Appendix B.2 of Koh et al. 2020. Each recipe's rates are those of the authors' released code.
backbone: {name: inception_v3.tv_in1k, auxiliary_weight: 0.4}
image_size: 299
augment: jitter-crop-flip
crop_fraction: centre
batch_size: 64
optimizer: {name: sgd, momentum: 0.9, lr: 0.01, weight_decay: 0.00004}
schedule: {name: constant}
head_schedule: same
head_start: random
calibrate: false
epochs: 1000
patience: 100
retrain: true
