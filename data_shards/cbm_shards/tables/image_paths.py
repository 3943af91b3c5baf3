"""From a table's column of image names, as people and their tools write them, to the files that they mean."""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from cbm_core.errors import some
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.file_matching import URL, FileFinder, Matches

ON_WINDOWS = re.compile(r"[A-Za-z]:/|//")
RESPELLED, ENDED = "with another spelling", "with an ending added"
MOVED = {"URL": "from URLs", "full": "from full paths", "relative": "in other folders"}


class FoundImages(NamedTuple):
    names: pd.Series  # each row's
    sizes: dict[str, int]  # of the files that exist
    remarks: list[str]


def image_paths(
    column: pd.Series, root: Path, problems: Problems, hint: str, may_lack: bool = False, embedded: Container[str] = ()
) -> FoundImages:
    """Normalised paths, so that `./a.jpg`, `a.jpg` and `ROOT/a.jpg` are one image. Nothing is fetched."""
    cells.report(column, column == "", f"{column.name} is blank", "", problems)
    prefix = os.path.normpath(root) + os.sep

    def normalised(text: str) -> str:
        is_no_path = not text or text in embedded or URL.match(text)
        return text if is_no_path else os.path.normpath(text.replace("\\", "/")).removeprefix(prefix)

    images, remarks = cells.rename_values(column, normalised), []
    if elsewhere := _windows_prefix(images.unique(), root):
        images = cells.rename_values(images, lambda name: name.removeprefix(elsewhere))
        remarks.append(f"{elsewhere} in {column.name} is read as {root}.")
    sizes = {name: _file_size(root / name) for name in images.unique() if name and name not in embedded}
    matches, ways = _matched(sizes, FileFinder(root))
    _refuse_ambiguity(images, matches, problems)
    files = {name: found.files[0] for name, found in matches.items()}
    for way, names in ways.items():
        remarks.append(f"{len(names):,} images are matched {way}, such as {names[0]!r} to {root / files[names[0]]}.")

    absent = [name for name, size in sizes.items() if size is None and name not in files and not may_lack]
    where = f"URLs are not fetched, but looked for under {root}" if any(map(URL.match, absent)) else None
    remedy = f"{where or f'Paths are taken from {root}'}. {hint}"
    cells.report(images, images.isin(absent), "No such image file", remedy, problems)
    if files:
        images = cells.rename_values(images, lambda name: files.get(name, name))
        sizes |= {file: _file_size(root / file) for file in files.values()}
    return FoundImages(images, {name: size for name, size in sizes.items() if size is not None}, remarks)


def _matched(sizes: Mapping[str, int | None], finder: FileFinder) -> tuple[dict[str, Matches], dict[str, list[str]]]:
    """The files for the names that are none, and those names by the way in which they were matched."""
    matches, ways = {}, defaultdict(list)
    if not (absent := [name for name, size in sizes.items() if size is None]):
        return {}, {}
    for name in absent:
        if not URL.match(name) and (files := finder.in_place(name)):
            matches[name] = Matches(files)
            ways[ENDED if files[0].count(".") > name.count(".") else RESPELLED].append(name)
    # Where other such names lead to their files, this one's is missing, and a namesake is a mask or a thumbnail.
    in_place = {_kind(name) for name, size in sizes.items() if size is not None or name in matches}
    moved = {name: finder.anywhere(name) for name in absent if _kind(name) not in in_place}
    closest: dict[str, int] = defaultdict(int)
    for found in moved.values():
        for file in found.files:
            closest[file] = max(closest[file], found.shared_parts)
    for name, found in moved.items():
        if files := [file for file in found.files if closest[file] == found.shared_parts]:
            matches[name] = found._replace(files=files)
            ways[MOVED[_kind(name)]].append(name)
    return matches, ways


def _kind(name: str) -> str:
    return "URL" if URL.match(name) else "full" if name.startswith("/") or ON_WINDOWS.match(name) else "relative"


def _refuse_ambiguity(images: pd.Series, matches: Mapping[str, Matches], problems: Problems) -> None:
    claims = defaultdict(list)
    for name, found in matches.items():
        if found.shared_parts and len(found.files) == 1:
            claims[found.files[0]].append(repr(name))
    several = [f"{name!r} fits {some(found.files, 3)}" for name, found in matches.items() if len(found.files) > 1]
    remedy = "Name a narrower --root, or write the files' paths."
    problems.add_cases(f"Several files fit a name in {images.name}", several, remedy=remedy)
    shared = [f"{some(names, 3)} fit {file}" for file, names in claims.items() if len(names) > 1]
    remedy = "Write them alike if they are one image, or else write the files' paths."
    problems.add_cases(f"Several names in {images.name} fit one file", shared, remedy=remedy)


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
