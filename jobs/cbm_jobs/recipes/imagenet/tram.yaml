method: {name: tram, tower_width: 128, tower_skip: true}
