method: {name: marginalisation, tower_width: 128, tower_skip: true}
