"""`cbm reproduce`."""

from collections.abc import Mapping
from typing import Any

import yaml
from pydantic import ValidationError

from cbm_core.errors import UserError, suggest
from cbm_core.events import Notice
from cbm_core.files import PathLike, local_path, write_text
from cbm_core.schema import Record
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.tracking import tracked, tracking_uri
from cbm_jobs import run_records
from cbm_jobs.analyses import Analysis
from cbm_jobs.experiments import EXPERIMENTS
from cbm_jobs.terminal import terminal


def reproduce(
    experiment: str, out: PathLike, overrides: Mapping[str, Any] | None = None, *, quiet: bool = False
) -> dict[str, Any]:
    """Run one of the papers' experiments, and write its table and plot to `out`."""
    if experiment not in EXPERIMENTS:
        raise UserError(f"Unknown experiment {experiment!r}. {suggest(experiment, EXPERIMENTS)}")
    setting, run = _setting(EXPERIMENTS[experiment].setting, overrides or {}), RunFolder(local_path(out))
    settings = {"experiment": experiment, **setting.model_dump(mode="json")}
    if (record := run_records.earlier_record(run)) is not None:
        if "experiment" not in record.settings:
            raise UserError(f"{run.path} holds a training run. Choose another --out.")
        run_records.refuse_changes(run, record.settings, settings)

    with terminal(quiet) as emit, run_records.exclusive(run.path):
        run.write_record(record or run_records.new_record(run, experiment, settings))
        run_records.set_status(run, "RUNNING")
        write_text(run.path / "config.yaml", yaml.safe_dump(settings, sort_keys=False))
        with tracked(run.path, tracking_uri(), emit), run_records.recording_status(run):
            outcome = EXPERIMENTS[experiment].run(setting, emit)
            Analysis(experiment, outcome.result, outcome.result["rows"], outcome.result["rows"], outcome.plot).save(run)
        emit(Notice(f"The table and the plot are {out}/analyses/{experiment}.csv and .png."))
    return outcome.result


def _setting(kind: type[Record], overrides: Mapping[str, Any]) -> Record:
    for key in overrides.keys() - kind.model_fields.keys():
        raise UserError(f"Unknown key {key!r}. {suggest(key, kind.model_fields)}")
    try:
        return kind.model_validate(overrides)
    except ValidationError as error:
        text = "\n".join(" ".join([*map(str, problem["loc"]), problem["msg"]]) for problem in error.errors())
        raise UserError(text.replace("a valid tuple", "a list, such as '[1,2]'")) from None
