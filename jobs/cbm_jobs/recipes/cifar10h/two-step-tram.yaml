method: {name: two-step-tram, tower_width: 64, tower_skip: false}
