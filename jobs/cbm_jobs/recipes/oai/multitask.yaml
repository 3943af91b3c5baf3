method: {name: multitask, concept_weight: 0.1}
