"""The networks, and the base classes of methods and predictors."""
