"""How a model knows when it does not know: images that are unfamiliar, and an accuracy that it can promise."""
