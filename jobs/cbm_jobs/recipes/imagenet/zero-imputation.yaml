method: {name: zero-imputation, tower_width: 128, tower_skip: true}
