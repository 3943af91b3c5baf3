method: {name: distilled-tram, tower_width: 64, tower_skip: false, temperature: 3, distill_weight: 0.5}
