# Appendix B.1 of Koh et al. 2020. Each recipe's rate is that of the authors' released code.
backbone: {name: resnet18.tv_in1k, train_from: layer2, pixel_statistics: data}
image_size: 512
augment: shift
crop_fraction: centre
batch_size: 8
optimizer: {name: adam, lr: 0.0005}
schedule: {name: step, every: 10, factor: 0.5}
head_schedule: same
head_start: random
calibrate: false
epochs: 30
