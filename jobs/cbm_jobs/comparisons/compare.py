"""`cbm compare`."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from cbm_core.errors import UserError, check_choice
from cbm_core.events import Emit, Notice
from cbm_core.storage.files import PathLike, digest, listed, locate, write_text
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.analysis import Analysis
from cbm_jobs.common.figure_files import save_figure
from cbm_jobs.common.parameter_types import OutputFolder, RunPath, Shown
from cbm_jobs.common.terminal import terminal
from cbm_jobs.comparisons import plots
from cbm_jobs.comparisons.groups import Group, find_baseline, find_groups, only_chosen
from cbm_jobs.comparisons.table import Comparison, comparison, description, flat_rows, markdown, shown_metrics
from cbm_jobs.runs import run_records


def compare(
    runs: RunPath | Sequence[RunPath],
    baseline: Annotated[str, Shown("RECIPE")] | None = None,
    *,
    split: Literal["val", "test"] | None = None,
    best: bool = False,
    out: OutputFolder | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Average runs over their seeds, and measure how each setting differs from a baseline.

    Args:
        runs: Folders of finished runs, folders of sweeps for all their trials, or MLflow addresses such as
            models:/birds/1.
        baseline: The recipe, or the name of the row, to compare the others with. By default the baseline method.
        split: The split whose scores are compared. By default test, or val if the data has no test split.
        best: Of a sweep, show only the points that it chose on val.
        out: A folder in which to keep the tables and pictures. They also go to MLflow.
        quiet: Print only warnings.

    Returns:
        A row for each setting, with its metrics and its differences from the baseline, and notes on the table.

    Raises:
        UserError: If a run is unfinished, or runs that look like seeds of one setting differ in more than the seed.
    """
    if not listed(runs):
        raise UserError("Name the runs or sweeps to compare.")
    with terminal(quiet) as emit:
        groups = find_groups(listed(runs), emit)
        base = find_baseline(groups, baseline)
        shown = only_chosen(groups, base) if best else groups
        result = comparison(groups, _split(shown, split), base, shown)
        if base is None and len(shown) > 1:
            result["notes"].append(
                "--baseline NAME adds each row's difference from one of them, if both were scored on the same rows."
            )
        _record(result, shown, out, emit)
    return result


def save_comparison(folder: RunFolder, result: Comparison, groups: Sequence[Group]) -> None:
    name = f"comparison-{result['split']}"
    Analysis(name, result, flat_rows(result), [], partial(plots.means, result)).save(folder)
    write_text(folder.analyses / f"{name}.md", markdown(result))
    pictures = {
        f"trade-off-{result['split']}": plots.trade_off(result),
        "learning-curves": plots.learning_curves(groups, next(iter(shown_metrics(result)), "")),
    }
    for picture, figure in pictures.items():
        if figure:
            save_figure(figure, folder.analyses / f"{picture}.png")


def _split(groups: Sequence[Group], split: str | None) -> str:
    if split:
        check_choice("--split", split, ("val", "test"))
    for name in [split] if split else ["test", "val"]:
        if not (lacking := [group.label for group in groups if not group.metrics(name)]):
            return name
    raise UserError(f"The data of {lacking[0]} has no {split or 'test or val'} split, so there are no scores on it.")


def _record(result: Comparison, groups: Sequence[Group], out: PathLike | None, emit: Emit) -> None:
    """The same comparison again is the same MLflow run."""
    records = [record for group in groups for run in group.runs.values() if (record := run.record())]
    settings = {"job": "compare", "split": result["split"], "baseline": result["baseline"]}
    identity = digest([settings, sorted(record.id for record in records)])
    with _folder(out) as folder:
        earlier = run_records.earlier_record(folder)
        if earlier and earlier.settings.get("job") != "compare":
            raise UserError(f"{out} holds the results of another job. Choose another --out.")
        record = run_records.new_record(folder, records[0].experiment, settings).model_copy(update={"id": identity})
        inputs = {**settings, "runs": [path for row in result["rows"] for path in row["runs"]]}

        def begin() -> None:
            run_records.start(folder, record, inputs)
            for stale in [*folder.analyses.glob("comparison-*"), *folder.analyses.glob("trade-off-*")]:
                stale.unlink()

        with run_records.opened_run(folder, begin, emit, is_kept=out is not None):
            save_comparison(folder, result, groups)
            write_text(folder.summary, description(result))
    emit(
        Notice(
            f"The table and its pictures are in {f'{out}/analyses, and in ' if out else ''}MLflow's run {record.name}."
        )
    )


@contextmanager
def _folder(out: PathLike | None) -> Iterator[RunFolder]:
    with tempfile.TemporaryDirectory() as scratch:
        yield RunFolder(Path(scratch, "comparison") if out is None else locate(out))
