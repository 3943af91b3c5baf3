format_version: 2
method:
  name: sequential
  head_lr: 0.002
  head_weight_decay: null
  head_epochs: null
  imbalance: none
  hidden: []
  concepts_per_class: null
backbone:
  name: test_vit
  pretrained: false
  frozen: true
  train_from: null
  norm: batch
  dense: null
  auxiliary_weight: 0.0
  pixel_statistics: weights
  parts: true
optimizer:
  name: adamw
  lr: 0.001
  weight_decay: 0.01
  momentum: 0.9
  nesterov: false
  eps: 1.0e-08
  backbone_lr: null
  decay_norms_and_biases: true
  clip_norm: null
schedule:
  name: cosine
  warmup_epochs: 0.0
  every: null
  milestones: []
  factor: 0.1
  min_lr: 0.0
head_schedule: cosine
head_start: fitted
head_fit: solved
wrong_labels: audit
fine_tune_epochs: 0
calibrate: true
subset:
  fraction: 1.0
  per_class: null
privileged:
  columns: null
  control: none
init_from: null
revisions:
- without migrates
- with the class bird 4
seed: 0
epochs: 30
patience: null
select: auto
fewest_val_images: 50
metrics: []
retrain: false
ema_decay: null
label_smoothing: 0.0
class_weights: null
batch_size: 64
micro_batch_size: null
drop_last: false
streams: 64
image_size: 64
train_sizes: []
augment: none
crop_fraction: null
antialias: fast
loader: webdataset
precision: fp32
deterministic: false
compile: false
checkpoint_seconds: 60.0
log_every: 50
