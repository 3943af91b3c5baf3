method: {name: joint, concept_weight: 0.01, imbalance: whole}
optimizer: {lr: 0.001, weight_decay: 0.0004}
