"""Uploads the shareable files of a run's folder to its MLflow run."""

import json
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mlflow import MlflowClient
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from cbm_core.storage.files import Location, local_copy, read_json, sorted_glob
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.tracking.anonymous_model import ANSWERS, CARD, write_anonymous_copy
from cbm_distributed.tracking.mlflow_model import FOLDER, write_mlflow_files
from cbm_distributed.tracking.model_environment import WHEELS, running_code_as_wheel
from cbm_distributed.tracking.session import FAIL_FAST
from cbm_distributed.tracking.sharing import Sharing

ANALYSES = "analyses"
WEIGHTS = "model.safetensors"
MODELS_TAG = "mlflow.log-model.history"  # with this tag, the UI offers to register the model
WHEEL_TAG = "cbm.wheel"  # the name of the wheel that the model requires
TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
SLOWEST_BYTES_PER_SECOND = 10**5


@dataclass(frozen=True)
class Artifacts:
    """The files of the MLflow run `run_id`, which come from `folder` as far as `sharing` allows."""

    client: MlflowClient
    run_id: str
    folder: RunFolder
    sharing: Sharing

    def upload(self, path: Location, destination: str | None = None) -> None:
        """Upload the file at `path` to the artifact folder `destination`, or to the top level.

        The timeout grows with the file, because a server answers only after it has passed the file on to its own store.
        """
        usual = os.environ.get(TIMEOUT) or FAIL_FAST[TIMEOUT]
        with local_copy(path) as copy:
            seconds = int(usual) + copy.stat().st_size // SLOWEST_BYTES_PER_SECOND
            os.environ[TIMEOUT] = str(seconds)  # MLflow has no argument for it
            try:
                self.client.log_artifact(self.run_id, str(copy), destination)
            finally:
                os.environ[TIMEOUT] = usual

    def upload_model(self) -> None:
        """Upload the run's model to `model/`, as an MLflow model.

        That folder gets the weights, model.json, any answer model, MLmodel, a wheel of our code and its requirements.
        MLflow's own `log_model` is not used, because it would store the weights a second time.
        """
        weights = self.folder.path / WEIGHTS
        if self._sizes(FOLDER).get(WEIGHTS) != weights.stat().st_size:  # not again after each analysis
            self.upload(weights, FOLDER)
        for name in (CARD, ANSWERS):
            if (path := self.folder.path / name).is_file():
                self._upload_without_names(path)
        self._upload_description()

    def upload_analyses(self) -> None:
        """Upload those files in `analyses/` that may be shared."""
        for path in sorted_glob(self.folder.analyses, "[!.]*"):
            if self.sharing.allows_file(path.name):
                self.upload(path, ANALYSES)

    def remove_private_analyses(self) -> None:
        """Remove MLflow's copies of the files that may not be shared, unless MLflow has the only copy."""
        for name in self._sizes(ANALYSES):
            if not self.sharing.allows_file(name) and (self.folder.analyses / name).is_file():
                self._remove(f"{ANALYSES}/{name}")

    def _upload_without_names(self, path: Location) -> None:
        """Upload a model's file without people's names, unless the user shares everything."""
        if self.sharing.everything:
            self.upload(path, FOLDER)
            return
        with tempfile.TemporaryDirectory() as scratch:
            write_anonymous_copy(path, Path(scratch))
            self.upload(Path(scratch, path.name), FOLDER)

    def _upload_description(self) -> None:
        """Upload MLmodel and the environment, unless this version of our code has done so already."""
        wheel = running_code_as_wheel()[0]
        earlier = self.client.get_run(self.run_id).data.tags.get(WHEEL_TAG)
        if earlier == wheel:
            return
        with tempfile.TemporaryDirectory() as scratch:
            model = write_mlflow_files(read_json(self.folder.path / CARD), self.run_id, Path(scratch))
            self.client.log_artifacts(self.run_id, scratch, FOLDER)
        self.client.set_tag(self.run_id, MODELS_TAG, json.dumps([model.get_tags_dict()]))
        self.client.set_tag(self.run_id, WHEEL_TAG, wheel)
        if earlier:
            with suppress(Exception):  # a store may forbid that, and nothing requires the wheel any more
                self._remove(f"{FOLDER}/{WHEELS}/{Path(earlier).name}")

    def _remove(self, artifact: str) -> None:
        location = self.client.get_run(self.run_id).info.artifact_uri
        get_artifact_repository(location, self.client.tracking_uri).delete_artifacts(artifact)

    def _sizes(self, destination: str) -> dict[str, int | None]:
        """Return the sizes of the artifacts in the folder `destination`, by name."""
        return {Path(file.path).name: file.file_size for file in self.client.list_artifacts(self.run_id, destination)}
