"""Finds the file that a table means, where no file has just the name that it gives."""

# os.path answers False for a name that no file could have, where pathlib raises.
# ruff: noqa: PTH100, PTH112, PTH113, PTH118, PTH208

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import parse_qs, unquote, unquote_plus, urlsplit

from cbm_core.errors import some
from cbm_core.images.folders import files_below, has_image_ending

URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://|/data/local-files/?\?")  # the second is Label Studio's
UPLOAD = re.compile(r"/upload/[0-9]+/[0-9a-f]{8}-([^/]+)$")  # Label Studio puts this before a file's own name
SIGNATURE = re.compile(r"\?(.*&)?([\w-]*signature|sig)=.*", re.IGNORECASE)  # of a URL that is valid for a while
Listing = dict[str, list[str]]


class ImageIndex:
    """Finds the images whose paths end most like a name: a URL, a path from another machine, or part of a path."""

    def __init__(self, paths: Iterable[str], root: str = "", other_folders: Iterable[str] = ()) -> None:
        """`paths` start at `root`. A name in one of `other_folders` fits no image in a folder of another name."""
        self._paths, self._root_parts = list(paths), _folded_parts(root)
        self._by_name = _listed_by(folded_name, self._paths)
        folders = {folder for path in self._paths for folder in path.split("/")[:-1]}
        self._folders = set(map(folded_name, {*folders, *other_folders}))

    def find(self, names: Sequence[str], table_names: Sequence[str] = ()) -> Listing:
        """The images that fit each name best, if any do. `table_names` may add the names in the table's other rows."""
        meant = {name: list(filter(None, map(_folded_parts, _paths_meant(name)))) for name in (*names, *table_names)}
        named_folders = {folder for paths in meant.values() for parts in paths for folder in parts[:-1]}

        def best(name: str) -> list[str]:
            for parts in meant[name]:
                paths = self._by_name.get(parts[-1], [])
                scores = {path: self._shared_parts(parts, path, is_relative(name), named_folders) for path in paths}
                if most := max(scores.values(), default=0):
                    return sorted(path for path, score in scores.items() if score == most)
            upload = UPLOAD.search(unquote(name))
            return sorted(self._by_upload_name.get(_as_uploaded(upload[1]), [])) if upload else []

        return {name: paths for name in names if (paths := best(name))}

    def _shared_parts(self, named: list[str], path: str, must_nest: bool, named_folders: set[str]) -> int:
        """Counted from the end. 0 where the folders that differ mean something: cats/1.jpg is not dogs/1.jpg."""
        found = [*self._root_parts, *_folded_parts(path)]
        for shared, (ours, theirs) in enumerate(zip(named[-2::-1], found[-2::-1], strict=False), start=1):
            if ours != theirs:
                is_below_root = shared <= path.count("/")
                is_another_folder = ours in self._folders and ours not in found
                is_another_rows = theirs in named_folders and theirs not in named
                return 0 if (must_nest and is_below_root) or is_another_folder or is_another_rows else shared
        return min(len(named), len(found)) + (len(named) == len(found))  # the whole path fits best

    @cached_property
    def _by_upload_name(self) -> Listing:
        return _listed_by(_as_uploaded, self._paths)


def names_sharing_an_image(found: Mapping[str, Sequence[str]]) -> list[str]:
    """A phrase for each image that several names fit. URLs that differ only in their signature are one name."""
    claims: dict[str, dict[str, str]] = defaultdict(dict)
    for name, images in found.items():
        if len(images) == 1:
            claims[images[0]][SIGNATURE.sub("", name)] = repr(name)
    return [f"{some(names.values(), 3)} fit {image}" for image, names in claims.items() if len(names) > 1]


class FileFinder:
    def __init__(self, root: Path) -> None:
        self.root = Path(os.path.abspath(root))
        self._listings: dict[str, Listing] = {}

    def in_place(self, name: str) -> list[str]:
        """In the folders that it names, but without its ending, or spelled in another case or Unicode form."""
        found, parts = ["/" if name.startswith("/") else ""], _parts(name)
        for left, part in zip(range(len(parts), 0, -1), parts, strict=True):
            found = [os.path.join(folder, own) for folder in found for own in self._entries(folder, part, left > 1)]
        return [file for file in found if os.path.isfile(self.root / file)]

    def anywhere(self, names: Sequence[str]) -> dict[str, list[str]]:
        """For each name, the images under the root whose paths end most like it."""
        if not names:
            return {}
        beside = [name for name in _listing(self.root.parent) if os.path.isdir(self.root.parent / name)]
        return ImageIndex(files_below(self.root), str(self.root), beside).find(names)

    def _entries(self, folder: str, part: str, is_folder: bool) -> list[str]:
        if is_folder and os.path.isdir(self.root / folder / part):
            return [part]
        if folder not in self._listings:
            self._listings[folder] = _listed_by(folded_name, _listing(self.root / folder))
        entries = self._listings[folder].get(folded_name(part), [])
        return [entry for entry in entries if part in (entry, entry.rpartition(".")[0])] or entries


def is_relative(name: str) -> bool:
    return not (URL.match(name) or re.match("([A-Za-z]:)?/", name))


def _paths_meant(name: str) -> list[str]:
    if not URL.match(name):
        return [name]
    try:
        url = urlsplit(name)
    except ValueError:
        return []
    if "/local-files" in url.path:
        return parse_qs(url.query).get("d", [])
    return list(dict.fromkeys([unquote(url.path), url.path, unquote_plus(url.path)]))  # as downloaders name files


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part]


def _folded_parts(path: str) -> list[str]:
    return [part for part in _parts(folded_name(path)) if part not in (".", "..")]


def _listing(folder: Path) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else []


def _listed_by(key: Callable[[str], str], paths: Iterable[str]) -> Listing:
    """An image is listed with and without its ending."""
    listed = defaultdict(list)
    for path in paths:
        listed[name := key(path.rpartition("/")[2])].append(path)
        if has_image_ending(name):
            listed[name.rpartition(".")[0]].append(path)
    return listed


def folded_name(name: str) -> str:
    """macOS and Windows ignore case, and macOS has stored accents apart from their letters."""
    return unicodedata.normalize("NFC", name.casefold())


def _as_uploaded(name: str) -> str:
    """Label Studio's server, Django, keeps only letters, digits and -_. of a name."""
    return re.sub(r"[^-\w.]", "", folded_name(name).strip().replace(" ", "_"))
