method: {name: multitask, concept_weight: 0.01, imbalance: whole}
schedule: {name: step, every: 20, factor: 0.1, min_lr: 0.0001}
