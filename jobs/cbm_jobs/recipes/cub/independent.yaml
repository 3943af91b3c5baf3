method: {name: independent, imbalance: whole, head_lr: 0.001, head_weight_decay: 0.00005}
