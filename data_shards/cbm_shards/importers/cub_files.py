"""Reads the text files of CUB-200-2011, and those that the concept bottleneck paper's authors derived from it."""

import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cbm_core.errors import UserError, short_list
from cbm_shards.tables.table_files import read_table

NOT_VISIBLE = 1  # the lowest certainty
UNANSWERED = -1


@contextmanager
def open_cub(source: Path) -> Iterator[Path]:
    """Yield the folder that holds images.txt, given CUB's folder or its archive as `source`.

    A compressed archive cannot be read out of order, so it is unpacked to a temporary folder until the context ends.
    """
    if source.is_file():
        with tempfile.TemporaryDirectory(prefix="cbm-cub-") as scratch:
            try:
                with tarfile.open(source) as archive:
                    archive.extractall(scratch, filter="data")
            except (tarfile.TarError, EOFError) as error:
                raise UserError(f"Could not unpack {source}: {str(error).splitlines()[0]}") from None
            yield find_cub_file(Path(scratch), "images.txt", "CUB_200_2011/images.txt").parent
    else:
        yield find_cub_file(source, "images.txt", "CUB_200_2011/images.txt").parent


def find_cub_file(root: Path, *places: str) -> Path:
    """Return the first of `places` that is a file in `root`. Raise if there is none."""
    for place in places:
        if (root / place).is_file():
            return root / place
    raise UserError(f"{root} is not laid out like CUB_200_2011: it has no {' or '.join(places)}.")


def read_pairs(path: Path) -> pd.Series:
    """Read a file with an id and a value on each line, and return the values indexed by id."""
    pairs: dict[int, str] = {}
    for number, line in enumerate(path.read_text(encoding="utf-8-sig", errors="replace").splitlines(), start=1):
        if fields := line.split(maxsplit=1):
            if len(fields) < 2 or not fields[0].isdecimal() or int(fields[0]) in pairs:
                raise UserError(f"{path}, line {number}: expected a new id and its value, not {line[:80]!r}.")
            pairs[int(fields[0])] = fields[1].strip()
    return pd.Series(pairs).sort_index()


def read_answers(path: Path, images: pd.Index, attributes: pd.Index) -> tuple[NDArray[np.int8], NDArray[np.int8]]:
    """Read the crowd workers' answers in image_attribute_labels.txt.

    Args:
        path: That file.
        images: The ids of all images.
        attributes: The ids of all attributes.

    Returns:
        Whether the attribute is present (0 or 1), and the certainty (1 to 4). Both are (images, attributes), with
        UNANSWERED where the file has no line.
    """
    try:
        # A few hundred lines have a stray sixth field, so only the first four are read.
        lines = pd.read_csv(path, sep=r"\s+", header=None, usecols=range(4), dtype=np.int32).to_numpy()
    except ValueError as error:
        raise UserError(f"{path} does not hold an image, attribute, answer and certainty per line: {error}") from None
    rows = images.get_indexer(lines[:, 0])
    columns = attributes.get_indexer(lines[:, 1])
    is_wrong = (rows < 0) | (columns < 0) | ~np.isin(lines[:, 2], (0, 1)) | ~np.isin(lines[:, 3], (1, 2, 3, 4))
    is_wrong |= pd.Index(rows * len(attributes) + columns).duplicated()
    if is_wrong.any():
        line = is_wrong.argmax()
        raise UserError(f"{path}, line {line + 1}: {lines[line].tolist()} is out of range, or answered twice.")
    present, certainty = np.full((2, len(images), len(attributes)), UNANSWERED, np.int8)
    present[rows, columns] = lines[:, 2]
    certainty[rows, columns] = lines[:, 3]
    return present, certainty


def read_class_concepts(path: Path, classes: pd.Index, attributes: list[str]) -> pd.DataFrame:
    """Read a table with the column `class_id` and a 0/1 column for any of the attributes.

    Args:
        path: The table.
        classes: The ids of all classes. Each needs one row.
        attributes: The names that a column may have.

    Returns:
        The values, indexed by class id.
    """
    table = read_table(path)
    names = [header for header in table.headers if header != "class_id"]
    if fault := next(filter(None, map(table.header_fault, ["class_id", *names])), None):
        raise UserError(f"{path}: {fault}")
    if unknown := [name for name in names if name not in attributes]:
        raise UserError(f"{path} has columns that are not CUB attributes: {short_list(unknown)}.")
    values = pd.DataFrame({name: pd.to_numeric(table.column(name).astype(str), "coerce") for name in table.headers})
    values = values.set_index("class_id")
    if not values.isin([0, 1]).to_numpy().all() or sorted(values.index) != sorted(classes):
        raise UserError(f"{path} must have one row for each of the {len(classes)} class ids, and only 0 or 1 in it.")
    return values.astype(float).set_axis(values.index.astype(int))


def read_val_ids(path: Path, train_ids: pd.Index) -> list[int]:
    """Return the image ids in the file `path`. Raise if one is not among `train_ids`."""
    if not path.is_file():
        raise UserError(f"{path} is not a file.")
    words = path.read_text(encoding="utf-8-sig", errors="replace").split()
    if wrong := [word for word in words if not (word.isdecimal() and int(word) in train_ids)]:
        raise UserError(f"{path} must list ids of CUB's training images, and these are not: {short_list(wrong)}.")
    return [int(word) for word in words]
