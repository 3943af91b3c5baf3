# Appendix B.2 of Koh et al. 2020.
recipe: cub/joint
set: {retrain: true, schedule.factor: 0.1, schedule.min_lr: 0.0001}
grid:
  optimizer.lr: [0.001, 0.01]
  optimizer.weight_decay: [0.0004, 0.00004]
  schedule:
    - {name: constant, every: null}
    - {name: step, every: 10}
    - {name: step, every: 15}
    - {name: step, every: 20}
