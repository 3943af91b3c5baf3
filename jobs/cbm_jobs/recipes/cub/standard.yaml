method: {name: standard}
schedule: {name: step, every: 20, factor: 0.1, min_lr: 0.0001}
