method: {name: het-dropout, tower_width: 64}
