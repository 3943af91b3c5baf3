"""The function behind `cbm compare`."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from cbm_core.errors import UserError, check_choice
from cbm_core.events import Emit, Notice
from cbm_core.storage.files import PathLike, as_name_list, json_digest, to_location, write_text
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.tracking.sharing import share_setting
from cbm_jobs.analyses.analysis import Analysis
from cbm_jobs.common.figure_files import save_figure
from cbm_jobs.common.parameter_types import OutputFolder, RunPath, Shown
from cbm_jobs.common.terminal import terminal
from cbm_jobs.comparisons.display import comparison_markdown, mlflow_description, shown_metrics, spreadsheet_rows
from cbm_jobs.comparisons.groups import RunGroup, drop_unchosen, find_baseline, find_groups
from cbm_jobs.comparisons.plots import plot_learning_curves, plot_means, plot_trade_off
from cbm_jobs.comparisons.results import Comparison
from cbm_jobs.comparisons.table import build_comparison
from cbm_jobs.runs import run_records


def compare(
    runs: RunPath | Sequence[RunPath],
    baseline: Annotated[str, Shown("RECIPE")] | None = None,
    *,
    split: Literal["val", "test"] | None = None,
    best: bool = False,
    out: OutputFolder | None = None,
    quiet: bool = False,
) -> Comparison:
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
    if not as_name_list(runs):
        raise UserError("Name the runs or sweeps to compare.")
    with terminal(quiet) as emit:
        groups = find_groups(as_name_list(runs), emit)
        baseline_group = find_baseline(groups, baseline)
        shown = drop_unchosen(groups, baseline_group) if best else groups
        comparison = build_comparison(groups, _choose_split(shown, split), baseline_group, shown)
        if baseline_group is None and len(shown) > 1:
            comparison["notes"].append(
                "--baseline NAME adds each row's difference from one of them, if both were scored on the same rows."
            )
        _save_as_run(comparison, shown, out, emit)
    return comparison


def save_comparison(folder: RunFolder, comparison: Comparison, groups: Sequence[RunGroup]) -> None:
    """Write a comparison's tables and figures.

    Args:
        folder: They go to its analyses/.
        comparison: What to write.
        groups: The runs behind the comparison's rows, for their learning curves.
    """
    name = f"comparison-{comparison['split']}"
    Analysis(name, comparison, spreadsheet_rows(comparison), [], partial(plot_means, comparison)).save(folder)
    write_text(folder.analyses / f"{name}.md", comparison_markdown(comparison))
    figures = {
        f"trade-off-{comparison['split']}": plot_trade_off(comparison),
        "learning-curves": plot_learning_curves(groups, next(iter(shown_metrics(comparison)), "")),
    }
    for figure_name, figure in figures.items():
        if figure:
            save_figure(figure, folder.analyses / f"{figure_name}.png")


def _choose_split(groups: Sequence[RunGroup], split: str | None) -> str:
    """Return `split`, or by default the first of test and val on which all groups have scores."""
    if split:
        check_choice("--split", split, ("val", "test"))
    for name in [split] if split else ["test", "val"]:
        if not (lacking := [group.label for group in groups if not group.metrics(name)]):
            return name
    raise UserError(f"The data of {lacking[0]} has no {split or 'test or val'} split, so there are no scores on it.")


def _save_as_run(comparison: Comparison, groups: Sequence[RunGroup], out: PathLike | None, emit: Emit) -> None:
    """Write the comparison to `out`, or else to a temporary folder, and copy it to MLflow.

    The run's id is a hash of what is compared, so repeating a comparison adds no run to MLflow.
    """
    records = [record for group in groups for run in group.runs.values() if (record := run.record())]
    settings = {"job": "compare", "split": comparison["split"], "baseline": comparison["baseline"]}
    run_id = json_digest([settings, sorted(record.id for record in records)])
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch, "comparison") if out is None else to_location(out))
        earlier = run_records.earlier_record(folder)
        if earlier and earlier.settings.get("job") != "compare":
            raise UserError(f"{out} holds the results of another job. Choose another --out.")
        record = run_records.new_record(folder, records[0].experiment, settings).model_copy(update={"id": run_id})
        inputs = {**settings, "runs": [path for row in comparison["rows"] for path in row["runs"]]}

        def begin() -> None:
            run_records.mark_started(folder, record, inputs)
            for stale in [*folder.analyses.glob("comparison-*"), *folder.analyses.glob("trade-off-*")]:
                stale.unlink()

        with run_records.opened_run(folder, begin, emit, is_kept=out is not None):
            save_comparison(folder, comparison, groups)
            write_text(folder.summary, mlflow_description(comparison))
    places = [f"{out}/analyses"] if out else []
    if share_setting() != "nothing":
        places.append(f'the MLflow run named "{record.name}"')
    if places:
        emit(Notice(f"The table and its pictures are in {', and in '.join(places)}."))
