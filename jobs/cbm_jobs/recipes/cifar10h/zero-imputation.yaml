method: {name: zero-imputation, tower_width: 64, tower_skip: false}
