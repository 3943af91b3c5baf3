"""The one way to predict and to explain a prediction. Start with `engine.py`."""
