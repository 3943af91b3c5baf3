method: {name: het-tram, tower_width: 128, tower_skip: true, factors: 15, temperature: 1.5}
schedule: {milestones: [90, 180, 240]}
epochs: 270
