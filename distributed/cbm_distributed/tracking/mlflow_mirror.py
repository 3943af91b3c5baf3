"""Makes an MLflow run match a run's folder. Any delivery can be repeated without doubling anything."""

import json
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag

from cbm_core.events import Point
from cbm_core.storage.files import Location, local_copy, read_json
from cbm_distributed.run_folder import RunFolder, RunRecord
from cbm_distributed.tracking.mlflow_model import FOLDER, describe_model
from cbm_distributed.tracking.mlflow_views import VIEW_TAG, runs_view, sweep_view
from cbm_distributed.tracking.session import CHOSEN_TAG, FAIL_FAST, sqlite_path

RUN_TAG = "cbm.run_id"
MODELS_TAG = "mlflow.log-model.history"  # by which the UI offers to register the model
ARTIFACTS = {"model.safetensors": FOLDER, "model.json": FOLDER, "metrics.json": None}
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development", VIEW_TAG: runs_view()}
MLFLOW_STATUS = {
    "RUNNING": "KILLED",  # a driver that is gone and still says RUNNING had no chance to say otherwise
    "STOPPED": "KILLED",  # MLflow has no other word for it, so a tag says why
}
LONGEST_TAG = 5000
TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
SLOWEST_BYTES_PER_SECOND = 10**5


class Mirror:
    def __init__(self, folder: RunFolder, uri: str, tags: Mapping[str, str] | None = None) -> None:
        self.folder, self.uri, self.tags = folder, uri, tags or {}
        self._opened: tuple[MlflowClient, str] | None = None
        self._delivered: dict[str, dict[int, float]] = defaultdict(dict)  # the latest value at each step
        self._offset = 0
        self.page: str | None = None  # in MLflow's UI

    def deliver(self, is_last: bool) -> str | None:
        """Return MLflow's id for the run."""
        record = self.folder.record()
        if record is None:
            return None
        # Forgotten until this delivery succeeds: after an error only the server knows what arrived.
        opened, self._opened = self._opened, None
        client, run_id = opened or self._open(record)
        points, offset = self.folder.history(self._offset)
        self._log(client, run_id, points)
        self._offset = offset
        if is_last:
            self._close(client, run_id, record)
        self._opened = client, run_id
        return run_id

    def _open(self, record: RunRecord) -> tuple[MlflowClient, str]:
        database = sqlite_path(self.uri)
        # Processes that create the same database or experiment at once crash.
        with FileLock(f"{database}.lock") if database else nullcontext():
            client = MlflowClient(self.uri)
            experiment = self._experiment(client, record.experiment)
        found = client.search_runs([experiment], f"tags.`{RUN_TAG}` = '{record.id}'")
        run = (
            found[0] if found else client.create_run(experiment, _ms(record.started), {RUN_TAG: record.id}, record.name)
        )
        run_id = run.info.run_id
        self.page = f"#/experiments/{experiment}/runs/{run_id}"
        if record.status == "RUNNING":
            client.update_run(run_id, "RUNNING")

        tags = {"mlflow.source.name": "cbm", "run_folder": str(self.folder.path), **record.environment}
        tags |= {**self.tags, **({"recipe": record.recipe} if record.recipe else {})}
        params = [Param(key, v if isinstance(v, str) else json.dumps(v)) for key, v in record.settings.items()]
        client.log_batch(run_id, params=params, tags=[RunTag(key, value) for key, value in tags.items()])
        if self.tags and CHOSEN_TAG not in tags and CHOSEN_TAG in run.data.tags:  # a resumed sweep found a better one
            client.delete_tag(run_id, CHOSEN_TAG)
        if record.data and not (run.inputs and run.inputs.dataset_inputs):
            source = json.dumps({"uri": record.data})
            kind = record.data.partition("://")[0] if "://" in record.data else "local"
            dataset = Dataset(record.data.rpartition("/")[2], record.settings["data.fingerprint"], kind, source)
            client.log_inputs(run_id, [DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])])
        _upload(client, run_id, self.folder.path / "config.yaml")
        if sweep := self.folder.sweep():
            client.set_experiment_tag(experiment, VIEW_TAG, sweep_view(sweep))
        for key in run.data.metrics:
            history = sorted(client.get_metric_history(run_id, key), key=lambda metric: metric.timestamp)
            self._delivered[key] = {metric.step: metric.value for metric in history}
        return client, run_id

    def _experiment(self, client: MlflowClient, name: str) -> str:
        if self.uri.startswith("databricks") and not name.startswith("/"):  # its experiments are a workspace's files
            name = f"/Shared/{name.replace('/', '-')}"
        if (experiment := client.get_experiment_by_name(name)) is None:
            database = sqlite_path(self.uri)
            artifacts = (database.parent / "mlruns").as_uri() if database else None
            return str(client.create_experiment(name, artifacts, EXPERIMENT_TAGS))
        if experiment.lifecycle_stage == "deleted":
            client.restore_experiment(experiment.experiment_id)
        return str(experiment.experiment_id)

    def _log(self, client: MlflowClient, run_id: str, points: list[Point], replaces: bool = False) -> None:
        """MLflow deletes no value, but of those at one step it shows the newest."""
        metrics = [
            Metric(key, value, _ms(point.time), point.step)
            for point in points
            for key, value in point.values.items()
            if point.step not in self._delivered[key] or (replaces and self._delivered[key][point.step] != value)
        ]
        if metrics:
            client.log_batch(run_id, metrics)
        for metric in metrics:
            self._delivered[metric.key][metric.step] = metric.value

    def _close(self, client: MlflowClient, run_id: str, record: RunRecord) -> None:
        ended = record.ended or time.time()
        if (results := self.folder.metrics()) is not None:
            final = {f"{split}/{name}": value for split, values in results.items() for name, value in values.items()}
            self._log(client, run_id, [Point(0, ended, final)], replaces=True)
            for name, folder in ARTIFACTS.items():
                path = self.folder.path / name
                sizes = {Path(file.path).name: file.file_size for file in client.list_artifacts(run_id, folder)}
                if sizes.get(name) != path.stat().st_size:  # each analysis ends here too, and a model is large
                    _upload(client, run_id, path, folder)
            self._describe_model(client, run_id)
        self._log(client, run_id, self.folder.analysis_points(), replaces=True)
        for path in self.folder.analyses.glob("[!.]*"):
            _upload(client, run_id, path, "analyses")
        if self.folder.summary.is_file():
            client.set_tag(run_id, "mlflow.note.content", self.folder.summary.read_text("utf-8")[:LONGEST_TAG])
        if record.error:
            client.set_tag(run_id, "stopped" if record.status == "STOPPED" else "error", record.error[:LONGEST_TAG])
        if record.status != "FAILED" and "error" in client.get_run(run_id).data.tags:
            client.delete_tag(run_id, "error")
        client.set_terminated(run_id, MLFLOW_STATUS.get(record.status, record.status), _ms(ended))

    def _describe_model(self, client: MlflowClient, run_id: str) -> None:
        """In place, since MLflow's own `log_model` would store the weights a second time."""
        if MODELS_TAG not in client.get_run(run_id).data.tags:
            with tempfile.TemporaryDirectory() as scratch:
                model = describe_model(read_json(self.folder.path / "model.json"), run_id, Path(scratch))
                client.log_artifacts(run_id, scratch, FOLDER)
            client.set_tag(run_id, MODELS_TAG, json.dumps([model.get_tags_dict()]))


def _upload(client: MlflowClient, run_id: str, path: Location, folder: str | None = None) -> None:
    """A server answers only once it has passed the file on to its own store, so the timeout grows with the file."""
    usual = os.environ.get(TIMEOUT) or FAIL_FAST[TIMEOUT]
    with local_copy(path) as copy:
        os.environ[TIMEOUT] = str(int(usual) + copy.stat().st_size // SLOWEST_BYTES_PER_SECOND)  # it has no argument
        try:
            client.log_artifact(run_id, str(copy), folder)
        finally:
            os.environ[TIMEOUT] = usual


def _ms(seconds: float) -> int:
    return round(seconds * 1000)
