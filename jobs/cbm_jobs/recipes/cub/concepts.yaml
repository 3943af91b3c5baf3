method: {name: concepts, imbalance: whole}
