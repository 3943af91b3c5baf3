method: {name: joint, concept_weight: 1, hidden: [50, 50]}
