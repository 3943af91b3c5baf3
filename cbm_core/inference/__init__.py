"""The one way to predict, explain and export."""
