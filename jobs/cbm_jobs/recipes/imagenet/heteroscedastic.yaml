method: {name: heteroscedastic, factors: 15, temperature: 1.5}
