method: {name: two-step-no-pi}
