"""From a table's column of paths, as people write them, to the files that they mean."""

import os
import re
import stat
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import pandas as pd

from cbm_shards.problems import Problems
from cbm_shards.tables import cells

ON_WINDOWS = re.compile(r"[A-Za-z]:/|//")


def image_paths(
    column: pd.Series, root: Path, problems: Problems, hint: str, may_lack: bool = False
) -> tuple[pd.Series, int]:
    """Normalised paths, so that `./a.jpg`, `a.jpg` and `ROOT/a.jpg` are one image, and their total size."""
    cells.report(column, column == "", f"{column.name} is blank", "", problems)
    prefix = os.path.normpath(root) + os.sep
    images = cells.rename_values(
        column, lambda text: text and os.path.normpath(text.replace("\\", "/")).removeprefix(prefix)
    )
    if elsewhere := _windows_prefix(images.unique(), root):
        images = cells.rename_values(images, lambda name: name.removeprefix(elsewhere))
    sizes = {name: _file_size(root / name) for name in images.unique() if name}
    absent = [name for name, size in sizes.items() if size is None and not may_lack]
    remedy = f"Paths are taken from {root}. {hint}"
    cells.report(images, images.isin(absent), "No such image file", remedy, problems)
    return images, sum(filter(None, sizes.values()))


def _windows_prefix(names: Iterable[str], root: Path) -> str:
    """The folder that `root` was on the machine where the table was made, such as C:/Users/ana/."""
    for name in islice(filter(ON_WINDOWS.match, names), 20):
        if _file_size(root / name) is None:
            for end in (slash.end() for slash in re.finditer("/+", name)):
                if _file_size(root / name[end:]) is not None:
                    return name[:end]
    return ""


def _file_size(path: Path) -> int | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None
