"""Makes an MLflow run match a run's folder. Any delivery can be repeated without doubling anything."""

import json
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag

from cbm_core.events import Point
from cbm_core.storage.locks import locked
from cbm_distributed.run_folder import RunFolder, RunRecord
from cbm_distributed.tracking.mlflow_artifacts import Artifacts
from cbm_distributed.tracking.mlflow_views import VIEW_TAG, runs_view, sweep_view
from cbm_distributed.tracking.moved_store import ARTIFACTS, repair_artifact_paths
from cbm_distributed.tracking.session import CHOSEN_TAG, MlflowIds, sqlite_path
from cbm_distributed.tracking.sharing import Sharing

RUN_TAG = "cbm.run_id"
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development", VIEW_TAG: runs_view()}
MLFLOW_STATUS = {
    "RUNNING": "KILLED",  # at the last delivery, this means that the driver died before it could record an end
    "STOPPED": "KILLED",  # MLflow has no other word for it, so a tag says why
}
LONGEST_TAG = 5000


class Mirror:
    """Copies one run's folder to one MLflow run.

    Args:
        folder: The run's folder.
        uri: MLflow's tracking URI.
        tags: Further tags for the MLflow run.
        removes_private: Whether the last delivery also removes MLflow's copies of files that may not be shared.
    """

    def __init__(
        self, folder: RunFolder, uri: str, tags: Mapping[str, str] | None = None, removes_private: bool = False
    ) -> None:
        self.folder = folder
        self.uri = uri
        self.tags = tags or {}
        self.removes_private = removes_private
        self._opened: tuple[MlflowClient, str] | None = None
        self._delivered: dict[str, dict[int, float]] = defaultdict(dict)  # the latest value at each step
        self._offset = 0
        self.ids: MlflowIds | None = None  # known after the first delivery

    def deliver(self, is_last: bool) -> str | None:
        """Send what MLflow does not have yet. If `is_last`, also send the results and close the MLflow run.

        Return MLflow's id for the run, or None if the folder has no record yet.
        """
        record = self.folder.record()
        if record is None:
            return None
        # Forget the connection until this delivery succeeds. After an error, only the server knows what has arrived.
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
        """Find or create the MLflow run, send its settings, and read its metrics. Return a client and the run's id."""
        database = sqlite_path(self.uri)
        # Processes that create the same database or experiment at once crash.
        with locked(database.with_name(f"{database.name}.lock")) if database else nullcontext():
            if database:
                repair_artifact_paths(database)
            client = MlflowClient(self.uri)
            experiment = self._experiment_id(client, record.experiment)
        found = client.search_runs([experiment], f"tags.`{RUN_TAG}` = '{record.id}'")
        if found:
            run = found[0]
        else:
            run = client.create_run(experiment, _milliseconds(record.started), {RUN_TAG: record.id}, record.name)
        run_id = run.info.run_id
        self.ids = MlflowIds(experiment, run_id)
        if record.status == "RUNNING":
            client.update_run(run_id, "RUNNING")

        tags = {"mlflow.source.name": "cbm", "run_folder": str(self.folder.path), **record.environment}
        tags |= self.tags
        if record.recipe:
            tags["recipe"] = record.recipe
        params = [
            Param(key, value if isinstance(value, str) else json.dumps(value)) for key, value in record.settings.items()
        ]
        client.log_batch(run_id, params=params, tags=[RunTag(key, value) for key, value in tags.items()])
        if self.tags and CHOSEN_TAG not in tags and CHOSEN_TAG in run.data.tags:  # a resumed sweep found a better one
            client.delete_tag(run_id, CHOSEN_TAG)
        if record.data and not (run.inputs and run.inputs.dataset_inputs):
            source = json.dumps({"uri": record.data})
            kind = record.data.partition("://")[0] if "://" in record.data else "local"
            dataset = Dataset(record.data.rpartition("/")[2], record.settings["data.fingerprint"], kind, source)
            client.log_inputs(run_id, [DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])])
        Artifacts(client, run_id, self.folder, Sharing.for_run(record)).upload(self.folder.path / "config.yaml")
        if sweep := self.folder.sweep():
            client.set_experiment_tag(experiment, VIEW_TAG, sweep_view(sweep))
        for key in run.data.metrics:
            history = sorted(client.get_metric_history(run_id, key), key=lambda metric: metric.timestamp)
            self._delivered[key] = {metric.step: metric.value for metric in history}
        return client, run_id

    def _experiment_id(self, client: MlflowClient, name: str) -> str:
        """Return the id of the experiment called `name`, after creating or restoring it if necessary."""
        if self.uri.startswith("databricks") and not name.startswith("/"):  # its experiments are a workspace's files
            name = f"/Shared/{name.replace('/', '-')}"
        if (experiment := client.get_experiment_by_name(name)) is None:
            database = sqlite_path(self.uri)
            artifacts = (database.parent / ARTIFACTS).as_uri() if database else None
            return str(client.create_experiment(name, artifacts, EXPERIMENT_TAGS))
        if experiment.lifecycle_stage == "deleted":
            client.restore_experiment(experiment.experiment_id)
        return str(experiment.experiment_id)

    def _log(self, client: MlflowClient, run_id: str, points: list[Point], replaces: bool = False) -> None:
        """Send those values of `points` that MLflow lacks. With `replaces`, also send values that have changed.

        MLflow never deletes a value, but it shows the newest of those at one step.
        """
        metrics = [
            Metric(key, value, _milliseconds(point.time), point.step)
            for point in points
            for key, value in point.values.items()
            if point.step not in self._delivered[key] or (replaces and self._delivered[key][point.step] != value)
        ]
        if metrics:
            client.log_batch(run_id, metrics)
        for metric in metrics:
            self._delivered[metric.key][metric.step] = metric.value

    def _close(self, client: MlflowClient, run_id: str, record: RunRecord) -> None:
        """Send the final metrics, the model and the analyses, and give the MLflow run its final status."""
        ended = record.ended or time.time()
        sharing = Sharing.for_run(record)
        artifacts = Artifacts(client, run_id, self.folder, sharing)
        if (results := self.folder.metrics()) is not None:
            final = {f"{split}/{name}": value for split, values in results.items() for name, value in values.items()}
            self._log(client, run_id, [Point(0, ended, final)], replaces=True)
            artifacts.upload(self.folder.path / "metrics.json")
            artifacts.upload_model()
        points = [
            replace(point, values={key: value for key, value in point.values.items() if sharing.allows_metric(key)})
            for point in self.folder.analysis_points()
        ]
        self._log(client, run_id, points, replaces=True)
        artifacts.upload_analyses()
        if self.removes_private:
            artifacts.remove_private_analyses()
        if self.folder.summary.is_file():
            client.set_tag(run_id, "mlflow.note.content", self.folder.summary.read_text("utf-8")[:LONGEST_TAG])
        if record.error and record.status == "STOPPED":  # the reason is a sweep's own sentence about scores
            client.set_tag(run_id, "stopped", record.error[:LONGEST_TAG])
        elif record.error:
            client.set_tag(run_id, "error", sharing.failure_text(record.error)[:LONGEST_TAG])
        if record.status != "FAILED" and "error" in client.get_run(run_id).data.tags:
            client.delete_tag(run_id, "error")
        client.set_terminated(run_id, MLFLOW_STATUS.get(record.status, record.status), _milliseconds(ended))


def _milliseconds(seconds: float) -> int:
    return round(seconds * 1000)
