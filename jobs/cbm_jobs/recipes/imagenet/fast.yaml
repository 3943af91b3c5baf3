# ResNet-50 in 40 epochs, after the schedule of ffcv-imagenet (Leclerc et al. 2023). Its accuracy has not been measured.
method: {name: baseline}
train_sizes: [160, 160, 160, 160, 192]
# Random crops enlarge objects, so a network trained on small crops does best on larger test images.
image_size: 256
batch_size: 512
optimizer: {lr: 0.2125, nesterov: false, weight_decay: 0.0001, decay_norms_and_biases: false}
label_smoothing: 0.1
schedule: {name: cosine, milestones: [], warmup_epochs: 2}
epochs: 40
drop_last: true
compile: true
