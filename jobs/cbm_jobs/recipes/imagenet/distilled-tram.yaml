method: {name: distilled-tram, tower_width: 128, tower_skip: true, temperature: 3, distill_weight: 0.5}
