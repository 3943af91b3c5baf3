"""`cbm export`."""

import warnings
from typing import Any, cast, get_args

from cbm_core.answers.answer_file import answer_model_notice
from cbm_core.answers.uses import USES
from cbm_core.errors import Damaged, UserError, check_choice
from cbm_core.models.bottleneck import Correctable
from cbm_core.saved.export import Format, write_portable
from cbm_core.saved.model import load_model
from cbm_core.saved.run_address import find_run
from cbm_core.storage.files import Location, atomic, file_checksum, locate, read_json, write_json
from cbm_jobs.common.parameter_types import OutputFile, RunPath


def export(run: RunPath, out: OutputFile, format: str | None = None, *, use: str | None = None) -> dict[str, Any]:
    """Write the model to `out`, and its description, which is also returned, to `out` + ".json".

    `format` is "onnx" or "pt2", by default the ending of `out`. `use` says how the input `corrections` counts: as
    "evidence", the default for a bottleneck, or as an "override". Only an unchanged earlier export is replaced.
    """
    run = find_run(run)
    path, kinds = locate(out), get_args(Format)
    suffix = path.name.rpartition(".")[2].lower()
    if format is None and suffix not in kinds:
        raise UserError("Give --format onnx or --format pt2, or an --out that ends in one of those.")
    check_choice("--format", kind := format or suffix, kinds)
    check_choice("--use", use or "evidence", USES)
    if path.is_dir():
        raise UserError(f"{path} is a folder. --out names the file to write, such as model.{kind}.")
    if suffix != kind:
        raise UserError(f"--out must end in .{kind}, by which other tools know the format.")
    beside = path.parent / f"{path.name}.json"
    _check_replaceable(path, beside)
    model, answers = load_model(run), None
    if use == "evidence" or (use is None and isinstance(model.predictor, Correctable)):
        answers = model.answer_model
        if notice := answer_model_notice(answers, run):
            warnings.warn(notice, stacklevel=2)
    with atomic(path) as scratch:
        description = write_portable(model, cast(Format, kind), scratch, answers)
        description["checksum"] = file_checksum(scratch)
    write_json(beside, description)
    return description


def _check_replaceable(path: Location, beside: Location) -> None:
    """Raise unless both files are absent, or are as an export wrote them."""
    description = _description_in(beside)
    if beside.exists() and description is None:
        raise UserError(f"{beside} exists, and is not the description of an export. Choose another --out.")
    if path.exists() and (description or {}).get("checksum") != file_checksum(path):
        raise UserError(
            f"{path} exists, and {beside.name} does not show it to be an unchanged export. "
            "Remove it, or choose another --out."
        )


def _description_in(path: Location) -> dict[str, Any] | None:
    try:
        document = read_json(path) if path.is_file() else {}
    except Damaged:
        return None
    return document if {"format_version", "format", "inputs", "concept_units"} <= document.keys() else None
