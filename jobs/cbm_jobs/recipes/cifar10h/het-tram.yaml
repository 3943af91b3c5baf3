method: {name: het-tram, tower_width: 64, tower_skip: false, factors: 4, temperature: 3}
