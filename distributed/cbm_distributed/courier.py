"""`python -m cbm_distributed.courier RUN`: delivers a run to MLflow until standard input closes."""

import json
import os
import select
import sys
from pathlib import Path

from filelock import FileLock

from cbm_distributed.mlflow_mirror import Mirror
from cbm_distributed.run_folder import RunFolder

SECONDS_BETWEEN_DELIVERIES = 3


def main(run: Path) -> None:
    mirror = Mirror(RunFolder(run), os.environ["MLFLOW_TRACKING_URI"])
    with FileLock(run / ".courier.lock"):  # a killed driver's courier may still be at work
        wait, is_last = 0, False
        while not is_last:
            is_last = bool(select.select([sys.stdin], [], [], wait)[0])
            wait, error = SECONDS_BETWEEN_DELIVERIES, None
            try:
                mirror.deliver(is_last)
            except Exception as failure:  # whatever it was, the next round tries again
                error = str(failure).strip().partition("\n")[0][:400] or type(failure).__name__
    print(json.dumps(error))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
