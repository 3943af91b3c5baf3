"""Finds the file that a table means, where no file has just the name that it gives."""

# os.path answers False for a name that no file could have, where pathlib raises.
# ruff: noqa: PTH100, PTH112, PTH113, PTH118, PTH208
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from cbm_shards.images.image_folders import files_below, has_image_ending

URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://|/data/local-files/?\?")  # the second is Label Studio's
UPLOAD = re.compile(r"(/upload/[0-9]+/)[0-9a-f]{8}-(?=[^/]+$)")  # Label Studio puts this before a file's own name


class Matches(NamedTuple):
    files: list[str]  # more than one is ambiguous
    shared_parts: int = 0  # of the name and the files' paths, counted from the end


class FileFinder:
    def __init__(self, root: Path) -> None:
        self.root = Path(os.path.abspath(root))
        self._listings: dict[str, dict[str, list[str]]] = {}

    def in_place(self, name: str) -> list[str]:
        """In the folders that it names, but without its ending, or spelled in another case or Unicode form."""
        found = ["/" if name.startswith("/") else ""]
        for part in filter(None, name.split("/")):
            found = [os.path.join(folder, entry) for folder in found for entry in self._entries(folder, part)]
        return [file for file in found if os.path.isfile(self.root / file)]

    def anywhere(self, name: str) -> Matches:
        """The images under the root whose paths end most like this one."""
        for path in _paths_meant(name):
            parts = [part for part in path.split("/") if part]
            files = self._everything.get(_folded(parts[-1]), []) if parts else []
            if scores := {file: score for file in files if (score := self._shared_parts(parts, file))}:
                best = max(scores.values())
                return Matches(sorted(file for file, score in scores.items() if score == best), best)
        return Matches([])

    def _entries(self, folder: str, part: str) -> list[str]:
        if part == ".." or os.path.isdir(self.root / folder / part):
            return [part]
        if folder not in self._listings:
            can_list = os.path.isdir(self.root / folder) and os.access(self.root / folder, os.R_OK)
            self._listings[folder] = _by_name(os.listdir(self.root / folder) if can_list else ())
        entries = self._listings[folder].get(_folded(part), [])
        return [entry for entry in entries if part in (entry, entry.rpartition(".")[0])] or entries

    @cached_property
    def _everything(self) -> dict[str, list[str]]:
        return _by_name(files_below(self.root))

    def _shared_parts(self, parts: list[str], file: str) -> int:
        """0 if the name leads into a folder beside the file's own: cats/1.jpg is not dogs/1.jpg."""
        folder, shared = (self.root / file).parent, 1
        for part in reversed(parts[:-1]):
            if _folded(part) != _folded(folder.name):
                return 0 if part != ".." and os.path.isdir(folder.parent / part) else shared
            folder, shared = folder.parent, shared + 1
        return shared


def _paths_meant(name: str) -> list[str]:
    path = as_typed = name
    if URL.match(name):
        try:
            url = urlsplit(name)
        except ValueError:
            return []
        as_typed = url.path  # some downloaders keep the escapes
        path = parse_qs(url.query).get("d", [""])[0] if "/local-files" in url.path else unquote(url.path)
    uploaded = UPLOAD.sub(r"\1", path)
    return list(dict.fromkeys([path, as_typed, uploaded]))


def _by_name(paths: Iterable[str]) -> dict[str, list[str]]:
    """An image is listed with and without its ending."""
    listed = defaultdict(list)
    for path in paths:
        listed[name := _folded(path.rpartition("/")[2])].append(path)
        if has_image_ending(name):
            listed[name.rpartition(".")[0]].append(path)
    return listed


def _folded(name: str) -> str:
    """macOS and Windows ignore case, macOS has stored accents apart from their letters, and uploads lose spaces."""
    return unicodedata.normalize("NFC", name.casefold()).replace(" ", "_")
