# Appendix D.2 of Collier et al. 2022. It states no batch or image size, so those are ours.
backbone: {name: mobilenetv1_100.ra4_e3600_r224_in1k, dense: 64}
image_size: 32
augment: none
crop_fraction: centre
batch_size: 64
# The paper's penalty of 0.001 Σw² has twice that gradient.
optimizer: {name: adam, lr: 0.001, eps: 0.0000001, weight_decay: 0.002}
schedule: {name: constant}
head_schedule: same
head_start: random
calibrate: false
epochs: 20
select: last
