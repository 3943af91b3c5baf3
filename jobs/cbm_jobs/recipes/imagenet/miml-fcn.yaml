method: {name: miml-fcn, tower_width: 128}
