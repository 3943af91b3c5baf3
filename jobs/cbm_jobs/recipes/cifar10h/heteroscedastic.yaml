method: {name: heteroscedastic, factors: 4, temperature: 3}
