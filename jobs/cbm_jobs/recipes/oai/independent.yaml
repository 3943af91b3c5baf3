method: {name: independent, hidden: [50, 50]}
