"""Finds the files that a table's column of image names refers to. No image is read.

A name is first taken as a path. If there is no such file, it is looked for in the same folder under another spelling,
and then in other folders by the rules of `ImageIndex`.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pandas as pd

from cbm_core.errors import UserError, short_list
from cbm_core.storage.files import Location
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.file_trees import FileTree, file_tree
from cbm_shards.tables.name_matching import (
    URL,
    ImageIndex,
    PathsByName,
    describe_ambiguous_names,
    describe_shared_images,
    fold_file_name,
    index_by_file_name,
    is_relative,
    normalise_path,
    path_parts,
)

FULL_WINDOWS_PATH = re.compile(r"[A-Za-z]:/|//")


class FoundImages(NamedTuple):
    """The files that `find_image_files` has found."""

    names: pd.Series  # each row's path, from the root if the file lies below it
    sizes: dict[str, int]  # in bytes, for the files that exist
    remarks: list[str]  # how names were matched
    warnings: list[str]  # matches that the user should check


class FileFinder:
    """Looks in a `tree` for the file that a name means, where no file has exactly that name."""

    def __init__(self, tree: FileTree) -> None:
        self.tree = tree
        self._folder_indexes: dict[str, PathsByName] = {}

    def find_in_named_folder(self, name: str) -> list[str]:
        """Return the files whose paths differ from `name` only in case, in Unicode form or by a file ending."""
        paths = ["/" if name.startswith("/") else ""]
        parts = path_parts(name)
        for depth, part in enumerate(parts, start=1):
            is_folder = depth < len(parts)
            paths = [
                posixpath.join(folder, entry)
                for folder in paths
                for entry in self._entries_like(part, folder, is_folder)
            ]
        return [path for path in paths if self.tree.status(path)]

    def find_in_any_folder(self, names: Sequence[str]) -> PathsByName:
        """Return, for each of `names` that has any, the files under the root whose paths end most like it."""
        if not names:
            return {}
        root = _normalised(self.tree.top)
        above = file_tree(root.parent)
        siblings: list[str] = []
        with suppress(UserError):  # a bucket's policy may allow listing only the root
            siblings = list(filter(above.is_folder, above.entries("")))
        return ImageIndex(self.tree.files(), str(root), siblings).find(names)

    def _entries_like(self, name: str, folder: str, is_folder: bool) -> list[str]:
        """Return the entries of `folder` that `name` may mean. An exact spelling wins over others."""
        if is_folder and self.tree.is_folder(posixpath.join(folder, name)):
            return [name]
        if folder not in self._folder_indexes:
            self._folder_indexes[folder] = index_by_file_name(self.tree.entries(folder), fold_file_name)
        entries = self._folder_indexes[folder].get(fold_file_name(name), [])
        return [entry for entry in entries if name in (entry, entry.rpartition(".")[0])] or entries


def find_image_files(
    column: pd.Series,
    tree: FileTree,
    problems: Problems,
    hint: str = "",
    allow_missing: bool = False,
    embedded: Container[str] = (),
) -> FoundImages:
    """Find the file for each row of a table. The names `./a.jpg`, `a.jpg` and `ROOT/a.jpg` are one image.

    Args:
        column: The images' paths, ids or URLs.
        tree: Its top is the root, where relative paths start, and under which other names are looked for.
        problems: Collects the names that are blank, have no file or are ambiguous.
        hint: A sentence to add to the message about missing files.
        allow_missing: Do not report names that have no file.
        embedded: The names of the images that the table itself holds. They are not looked for.

    Returns:
        Each row's file, the files' sizes, and messages on how they were found.
    """
    cells.report_rows(column, column == "", f"{column.name} is blank", "", problems)
    root = tree.top
    root_prefix = f"{_normalised(root)}/"

    def normalise(name: str) -> str:
        return name if name in embedded else normalise_path(name).removeprefix(root_prefix)

    images = cells.rename_values(column, normalise)
    remarks = []
    if windows_root := _find_windows_root(images.unique(), tree):
        count = sum(name.startswith(windows_root) for name in images.unique())
        images = cells.rename_values(images, lambda name: name.removeprefix(windows_root))
        remarks.append(f"Images matched from Windows paths: {count:,}, with {root} for {windows_root}.")
    names = [name for name in images.unique() if name and name not in embedded]
    tree.look_up(names)
    sizes = {name: _file_size(tree, name) for name in names}
    respelt, moved = _search_for_absent_files(sizes, FileFinder(tree))
    _report_ambiguous_matches(str(column.name), respelt, moved, problems)
    files = {name: paths[0] for name, paths in (respelt | moved).items()}
    remarks += _remarks_on_matches(respelt, moved, root)

    absent = [name for name, size in sizes.items() if size is None and name not in files and not allow_missing]
    where = f"Paths are taken from {root}"
    if any(map(URL.match, absent)):
        where = f"URLs are not fetched, but looked for under {root}"
    cells.report_rows(images, images.isin(absent), "No such image file", f"{where}. {hint}", problems)
    if files:
        images = cells.rename_values(images, lambda name: files.get(name, name))
        sizes |= {file: _file_size(tree, file) for file in files.values()}
    known_sizes = {name: size for name, size in sizes.items() if size is not None}
    return FoundImages(images, known_sizes, remarks, _warnings_on_unnamed_folders(moved))


def _normalised(root: Location) -> Location:
    """Return `root` as a full path without parts such as `..`."""
    return Path(posixpath.normpath(root.absolute())) if isinstance(root, Path) else root


def _search_for_absent_files(sizes: Mapping[str, int | None], finder: FileFinder) -> tuple[PathsByName, PathsByName]:
    """For the names without a size, return the matches in the named folders, and the matches in other folders."""
    absent = [name for name, size in sizes.items() if size is None]
    if not absent:
        return {}, {}
    respelt = {name: files for name in absent if not URL.match(name) and (files := finder.find_in_named_folder(name))}
    # If other names of the same form lead to their files, this file is really missing. One with the same name in
    # another folder would be a mask or a thumbnail.
    working_forms = {_form_of_name(name) for name, size in sizes.items() if size is not None or name in respelt}
    return respelt, finder.find_in_any_folder([name for name in absent if _form_of_name(name) not in working_forms])


def _form_of_name(name: str) -> str:
    """Tell URLs, relative paths and full paths apart. The result completes the phrase "Images matched ..."."""
    if URL.match(name):
        return "from URLs"
    return "in other folders" if is_relative(name) else "from full paths"


def _remarks_on_matches(respelt: PathsByName, moved: PathsByName, root: Location) -> Iterator[str]:
    """Yield a sentence for each way in which names were matched, with a count and an example."""
    pairs_by_way = defaultdict(list)
    for name, (file, *_) in respelt.items():
        way = "with an ending added" if file.count(".") > name.count(".") else "with another spelling"
        pairs_by_way[way].append((name, file))
    for name, (file, *_) in moved.items():
        pairs_by_way[_form_of_name(name)].append((name, file))
    for way, pairs in pairs_by_way.items():
        name, file = pairs[0]
        yield f"Images matched {way}: {len(pairs):,}, such as {name!r} to {root / file}."


def _warnings_on_unnamed_folders(moved: PathsByName) -> list[str]:
    """Return a warning if files were found in folders that their names do not mention.

    It lists the folders with the fewest files first, since a wrong match is most likely there.
    """
    folders = ((name, file.rpartition("/")[0]) for name, (file, *_) in moved.items())
    counts = Counter(
        folder for name, folder in folders if folder and f"{folder}/".casefold() not in unquote(name).casefold()
    )
    if not counts:
        return []
    where = short_list((f"{count:,} in {folder}/" for folder, count in reversed(counts.most_common())), 6)
    return [f"Images were found in folders that the table does not name: {where}. Check that they are the right ones."]


def _report_ambiguous_matches(header: str, respelt: PathsByName, moved: PathsByName, problems: Problems) -> None:
    ambiguous = describe_ambiguous_names(respelt | moved)
    remedy = "Name a narrower --root, or write the files' paths."
    problems.add_cases(f"Several files fit a name in {header}", ambiguous, remedy=remedy)
    remedy = "Write them alike if they are one image, or else write the files' paths."
    problems.add_cases(f"Several names in {header} fit one file", describe_shared_images(moved), remedy=remedy)


def _find_windows_root(names: Iterable[str], tree: FileTree) -> str:
    """Return the path that the root had on the Windows machine that made the table, such as C:/Users/ana/, or ""."""
    for name in islice(filter(FULL_WINDOWS_PATH.match, names), 20):
        if _file_size(tree, name) is None:
            for end in (slash.end() for slash in re.finditer("/+", name)):
                if _file_size(tree, name[end:]) is not None:
                    return name[:end]
    return ""


def _file_size(tree: FileTree, name: str) -> int | None:
    """Return the size in bytes, or None if `name` is not a regular file."""
    status = tree.status(name)
    return status and status.size
