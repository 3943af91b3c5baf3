# The paper's "no bottleneck".
method: {name: baseline}
optimizer: {weight_decay: 0.0004}
schedule: {name: step, every: 20, factor: 0.1, min_lr: 0.0001}
