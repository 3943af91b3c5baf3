"""`cbm export`."""

import warnings
from typing import Any, Literal, cast, get_args

from cbm_core.answers.answer_file import weak_answer_model_warning
from cbm_core.answers.evidence import USES
from cbm_core.errors import Damaged, UserError, check_choice
from cbm_core.inference.engine import NO_PROMISE_FOR_OVERRIDES, promise_for
from cbm_core.models.bottleneck import Correctable
from cbm_core.saved.export import ExportDescription, Format, export_model
from cbm_core.saved.model import load_model
from cbm_core.saved.run_address import find_run
from cbm_core.storage.files import Location, atomic_write, file_checksum, read_json, to_location, write_json
from cbm_core.storage.overwriting import check_replaceable, has_checksum
from cbm_jobs.common.parameter_types import AnswerUse, OutputFile, RunPath, Share

KEYS_OF_A_DESCRIPTION = frozenset({"format_version", "format", "inputs", "concept_units"})


def export(
    run: RunPath,
    out: OutputFile,
    format: Literal["onnx", "pt2"] | None = None,
    *,
    use: AnswerUse | None = None,
    min_accuracy: Share | None = None,
) -> ExportDescription:
    """Write a model that runs without cbm-tram, in fp32 and at any batch size.

    Args:
        run: A finished run's folder, a sweep's folder for its winner, or an MLflow address such as models:/birds/1.
        out: The file to write, such as model.onnx. Its description is written beside it, with .json added to the name.
            An existing file is replaced only if it is an unchanged export.
        format: ONNX, or a PyTorch program. By default, the ending of `out`.
        use: How the values in the exported model's second input count. By default they are evidence. A model without
            a bottleneck gets that input only if this is evidence.
        min_accuracy: Add the output `abstains`, so that at least this share of the other labels is right. The model
            then takes values only if `use` is evidence.

    Returns:
        The description of the model's inputs and outputs, with the rules for reading an image.

    Raises:
        UserError: If the format is unclear, or another file would be replaced.
    """
    run = find_run(run)
    path = to_location(out)
    file_format = _choose_format(path, format)
    check_choice("--use", use or "evidence", USES)
    description_path = path.parent / f"{path.name}.json"
    earlier = _read_description(description_path)
    check_replaceable(description_path, "the description of an export", lambda _: bool(earlier))
    check_replaceable(path, "an unchanged export", lambda file: has_checksum(file, [earlier.get("checksum")]))
    model = load_model(run)
    answer_model = None
    if use == "override" and min_accuracy is not None:
        raise UserError(NO_PROMISE_FOR_OVERRIDES)
    if use == "evidence" or (use is None and min_accuracy is None and isinstance(model.predictor, Correctable)):
        answer_model = model.answer_model
        if notice := weak_answer_model_warning(answer_model, run):
            warnings.warn(notice, stacklevel=2)
    promise = None if min_accuracy is None else promise_for(model, min_accuracy, answer_model)
    with atomic_write(path) as scratch:
        description = export_model(model, file_format, scratch, answer_model, promise)
        description["checksum"] = file_checksum(scratch)
    write_json(description_path, description)
    return description


def _choose_format(path: Location, given: str | None) -> Format:
    """Return the `given` format, or else that of the file's ending. Raises unless the ending matches the format."""
    ending = path.name.rpartition(".")[2].lower()
    if given is None and ending not in get_args(Format):
        raise UserError("Give --format onnx or --format pt2, or an --out that ends in one of those.")
    file_format = given or ending
    check_choice("--format", file_format, get_args(Format))
    if path.is_dir():
        raise UserError(f"{path} is a folder. --out names the file to write, such as model.{file_format}.")
    if ending != file_format:
        raise UserError(f"--out must end in .{file_format}, by which other tools know the format.")
    return cast(Format, file_format)


def _read_description(path: Location) -> dict[str, Any]:
    """Return the description of an export at `path`, or an empty dict if the file is absent or is something else."""
    try:
        document = read_json(path) if path.is_file() else {}
    except Damaged:
        return {}
    return document if document.keys() >= KEYS_OF_A_DESCRIPTION else {}
