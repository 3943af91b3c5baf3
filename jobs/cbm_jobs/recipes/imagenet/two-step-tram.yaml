method: {name: two-step-tram, tower_width: 128, tower_skip: true}
