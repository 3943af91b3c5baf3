"""What each rank runs. Nothing here imports Ray or MLflow."""
