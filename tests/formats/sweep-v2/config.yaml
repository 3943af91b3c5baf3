recipe:
- baseline
set:
  backbone.name: small-cnn
  backbone.frozen: true
  image_size: 16
  epochs: 4
  precision: fp32
grid:
  optimizer.lr:
  - 0.0001
  - 0.03
