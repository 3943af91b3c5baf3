"""A program that asks the tracking server for one experiment, and prints what is wrong if that fails."""

import os

from cbm_distributed.tracking.mlflow_sync import check_server, short_message

if __name__ == "__main__":
    try:
        uri = os.environ["MLFLOW_TRACKING_URI"]
        check_server(uri)
        from mlflow import MlflowClient

        MlflowClient(uri).search_experiments(max_results=1)
    except Exception as error:
        print(short_message(error))
