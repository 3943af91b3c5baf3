method: {name: standard, hidden: [50, 50]}
optimizer: {lr: 0.00005}
