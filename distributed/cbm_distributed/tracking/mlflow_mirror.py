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
from cbm_distributed.tracking.moved_store import ARTIFACTS, follow_move
from cbm_distributed.tracking.session import CHOSEN_TAG, sqlite_path
from cbm_distributed.tracking.sharing import Sharing

RUN_TAG = "cbm.run_id"
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development", VIEW_TAG: runs_view()}
MLFLOW_STATUS = {
    "RUNNING": "KILLED",  # a driver that is gone and still says RUNNING had no chance to say otherwise
    "STOPPED": "KILLED",  # MLflow has no other word for it, so a tag says why
}
LONGEST_TAG = 5000


class Mirror:
    def __init__(
        self, folder: RunFolder, uri: str, tags: Mapping[str, str] | None = None, removes_private: bool = False
    ) -> None:
        """With `removes_private`, the last delivery also removes MLflow's copies of files that may not be shared."""
        self.folder, self.uri, self.tags = folder, uri, tags or {}
        self.removes_private = removes_private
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
        with locked(database.with_name(f"{database.name}.lock")) if database else nullcontext():
            if database:
                follow_move(database)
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
        Artifacts(client, run_id, self.folder, Sharing.of(record)).upload(self.folder.path / "config.yaml")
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
            artifacts = (database.parent / ARTIFACTS).as_uri() if database else None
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
        ended, sharing = record.ended or time.time(), Sharing.of(record)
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
            client.set_tag(run_id, "error", sharing.failure(record.error)[:LONGEST_TAG])
        if record.status != "FAILED" and "error" in client.get_run(run_id).data.tags:
            client.delete_tag(run_id, "error")
        client.set_terminated(run_id, MLFLOW_STATUS.get(record.status, record.status), _ms(ended))


def _ms(seconds: float) -> int:
    return round(seconds * 1000)
