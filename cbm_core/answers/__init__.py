"""People's answers about concepts: the answer model, its fitting, and what answers do to a prediction."""
