"""`cbm export`."""

from typing import Any, cast, get_args

from cbm_core.errors import UserError, check_choice
from cbm_core.saved.export import Format, write_portable
from cbm_core.saved.model import load_model
from cbm_core.storage.files import PathLike, atomic, locate, write_json


def export(run: PathLike, out: PathLike, format: str | None = None) -> dict[str, Any]:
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
    model = load_model(run)
    with atomic(path) as scratch:
        description = write_portable(model, cast(Format, kind), scratch)
    write_json(path.parent / f"{path.name}.json", description)
    return description
