method: {name: baseline}
