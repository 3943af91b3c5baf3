"""`cbm export`."""

from typing import Any, cast, get_args

from cbm_core.errors import Damaged, UserError, check_choice
from cbm_core.evaluation.uses import USES
from cbm_core.saved.answers import check_use, load_answer_model
from cbm_core.saved.export import Format, write_portable
from cbm_core.saved.model import load_model
from cbm_core.storage.files import Location, PathLike, atomic, locate, read_json, write_json


def export(run: PathLike, out: PathLike, format: str | None = None, *, use: str = "override") -> dict[str, Any]:
    """Write the model to `out`, and its description, which is also returned, to `out` + ".json"."""
    path, kinds = locate(out), get_args(Format)
    suffix = path.name.rpartition(".")[2].lower()
    if format is None and suffix not in kinds:
        raise UserError("Give --format onnx or --format pt2, or an --out that ends in one of those.")
    check_choice("--format", kind := format or suffix, kinds)
    if path.is_dir():
        raise UserError(f"{path} is a folder. --out names the file to write, such as model.{kind}.")
    if suffix != kind:  # also keeps a slip from replacing another kind of file
        raise UserError(f"--out must end in .{kind}, by which other tools know the format.")
    if (beside := path.parent / f"{path.name}.json").exists() and not _is_description(beside):
        raise UserError(f"{beside} exists, and is not the description of an export. Choose another --out.")
    model, answers = load_model(run), None
    check_choice("--use", use, USES)
    if use == "evidence":
        check_use(model, use)
        answers = load_answer_model(model, run)
    with atomic(path) as scratch:
        description = write_portable(model, cast(Format, kind), scratch, answers)
    write_json(beside, description)
    return description


def _is_description(path: Location) -> bool:
    try:
        return path.is_file() and {"format_version", "format", "inputs", "concept_units"} <= read_json(path).keys()
    except Damaged:
        return False
