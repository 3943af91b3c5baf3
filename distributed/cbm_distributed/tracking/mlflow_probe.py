"""A program that asks the tracking server for one experiment, and prints what is wrong if that fails."""

import os

from cbm_distributed.tracking.mlflow_sync import check_server

if __name__ == "__main__":
    try:
        check_server(uri := os.environ["MLFLOW_TRACKING_URI"])
        from mlflow import MlflowClient

        MlflowClient(uri).search_experiments(max_results=1)
    except Exception as error:
        print(str(error).strip().partition("\n")[0][:400] or type(error).__name__)
