# The paper's "no bottleneck".
method: {name: baseline}
optimizer: {lr: 0.00005}
