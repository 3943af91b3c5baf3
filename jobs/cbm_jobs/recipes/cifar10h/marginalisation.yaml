method: {name: marginalisation, tower_width: 64, tower_skip: false}
