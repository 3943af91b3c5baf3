method: {name: concepts}
