"""From a table's column of image names, as people and their tools write them, to the files that they mean."""

import os
import re
import stat
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pandas as pd

from cbm_core.errors import some
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.file_matching import URL, FileFinder, is_relative, names_sharing_an_image

ON_WINDOWS = re.compile(r"[A-Za-z]:/|//")
Matches = dict[str, list[str]]  # the files that fit each name


class FoundImages(NamedTuple):
    names: pd.Series  # each row's
    sizes: dict[str, int]  # of the files that exist
    remarks: list[str]
    notes: list[str]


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
        count = sum(name.startswith(elsewhere) for name in images.unique())
        images = cells.rename_values(images, lambda name: name.removeprefix(elsewhere))
        remarks.append(f"Images matched from Windows paths: {count:,}, with {root} for {elsewhere}.")
    sizes = {name: _file_size(root / name) for name in images.unique() if name and name not in embedded}
    in_place, moved = _matched(sizes, FileFinder(root))
    _refuse_ambiguity(str(column.name), in_place, moved, problems)
    files = {name: found[0] for name, found in (in_place | moved).items()}
    remarks += _how_matched(in_place, moved, root)

    absent = [name for name, size in sizes.items() if size is None and name not in files and not may_lack]
    where = f"URLs are not fetched, but looked for under {root}" if any(map(URL.match, absent)) else None
    remedy = f"{where or f'Paths are taken from {root}'}. {hint}"
    cells.report(images, images.isin(absent), "No such image file", remedy, problems)
    if files:
        images = cells.rename_values(images, lambda name: files.get(name, name))
        sizes |= {file: _file_size(root / file) for file in files.values()}
    return FoundImages(
        images, {name: size for name, size in sizes.items() if size is not None}, remarks, list(_unnamed_folders(moved))
    )


def _matched(sizes: Mapping[str, int | None], finder: FileFinder) -> tuple[Matches, Matches]:
    """For the names that are no file's, the files in the folders that they name, and those in other folders."""
    absent = [name for name, size in sizes.items() if size is None]
    in_place = {name: files for name in absent if not URL.match(name) and (files := finder.in_place(name))}
    # Where other such names lead to their files, this one's is missing, and a namesake is a mask or a thumbnail.
    found = {_kind(name) for name, size in sizes.items() if size is not None or name in in_place} if absent else set()
    return in_place, finder.anywhere([name for name in absent if _kind(name) not in found])


def _kind(name: str) -> str:
    return "from URLs" if URL.match(name) else "in other folders" if is_relative(name) else "from full paths"


def _how_matched(in_place: Matches, moved: Matches, root: Path) -> Iterator[str]:
    ways = defaultdict(list)
    for name, (file, *_) in in_place.items():
        ways["with an ending added" if file.count(".") > name.count(".") else "with another spelling"].append(
            (name, file)
        )
    for name, (file, *_) in moved.items():
        ways[_kind(name)].append((name, file))
    for way, pairs in ways.items():
        yield f"Images matched {way}: {len(pairs):,}, such as {pairs[0][0]!r} to {root / pairs[0][1]}."


def _unnamed_folders(moved: Matches) -> Iterator[str]:
    """The rarest first, since that is where a namesake of a missing file would be."""
    folders = ((name, file.rpartition("/")[0]) for name, (file, *_) in moved.items())
    counts = Counter(
        folder for name, folder in folders if folder and f"{folder}/".casefold() not in unquote(name).casefold()
    )
    if counts:
        where = some((f"{count:,} in {folder}/" for folder, count in reversed(counts.most_common())), 6)
        yield f"Images were found in folders that the table does not name: {where}. Check that they are the ones meant."


def _refuse_ambiguity(column: str, in_place: Matches, moved: Matches, problems: Problems) -> None:
    several = [f"{name!r} fits {some(files, 3)}" for name, files in (in_place | moved).items() if len(files) > 1]
    remedy = "Name a narrower --root, or write the files' paths."
    problems.add_cases(f"Several files fit a name in {column}", several, remedy=remedy)
    remedy = "Write them alike if they are one image, or else write the files' paths."
    problems.add_cases(f"Several names in {column} fit one file", names_sharing_an_image(moved), remedy=remedy)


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
