"""`cbm pack`."""

from collections.abc import Mapping, Sequence
from typing import Any

from cbm_core.errors import some
from cbm_core.events import Emit, Notice
from cbm_core.files import PathLike, local_path
from cbm_jobs.inspection import inspect
from cbm_jobs.terminal import terminal
from cbm_shards.importers.table import TableOptions, import_table
from cbm_shards.pack import check_destination, pack
from cbm_shards.source import Source


def pack_table(
    table: PathLike,
    out: PathLike,
    *,
    image: str,
    label: str,
    root: PathLike | None = None,
    split: str | None = None,
    group: str | None = None,
    concepts: str | Sequence[str] = (),
    privileged: str | Sequence[str] = (),
    kinds: Mapping[str, str] | None = None,
    regression: bool = False,
    max_side: int | None = None,
    val_fraction: float | None = None,
    test_fraction: float | None = None,
    seed: int = 0,
    quiet: bool = False,
) -> dict[str, Any]:
    """Pack a table of annotations and its images into `out`, and return what `inspect` says of it."""
    check_destination(local_path(out))
    options = TableOptions(
        image=image,
        label=label,
        root=None if root is None else local_path(root),
        split=split,
        group=group,
        concepts=[concepts] if isinstance(concepts, str) else concepts,
        privileged=[privileged] if isinstance(privileged, str) else privileged,
        kinds=kinds or {},
        regression=regression,
        val_fraction=val_fraction,
        test_fraction=test_fraction,
        seed=seed,
    )
    with terminal(quiet) as emit:
        source = import_table(local_path(table, follow_links=False), options)
        _warn_of_gaps(source, emit)
        pack(source, local_path(out), max_side, seed, emit)
    return inspect(out)


def _warn_of_gaps(source: Source, emit: Emit) -> None:
    splits, labels = source.rows["split"], source.rows["label"]
    if not (splits == "val").any():
        text = "There is no val split, so training will keep its last epoch. --val-fraction 0.1 draws one."
        emit(Notice(text, warning=True))
    trained = set(labels[splits == "train"].unique()) if source.schema.label.classes else set()
    if untrained := [name for name in source.schema.label.classes if name not in trained]:
        emit(Notice(f"These classes have no training rows: {some(untrained)}.", warning=True))
