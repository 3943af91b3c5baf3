"""Matches the names of images in a table, such as URLs or paths from another machine, to known images.

`ImageIndex` holds the rules. `match_image_names` applies them to a data set's images, and `image_paths.py` to files
on disk.
"""

# os.path returns False for a name that no file could have, where pathlib raises.
# ruff: noqa: PTH100, PTH113, PTH117

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from urllib.parse import parse_qs, unquote, unquote_plus, urlsplit

from cbm_core.errors import short_list
from cbm_core.images.folders import has_image_extension
from cbm_shards.problems import Problems

URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://|/data/local-files/?\?")  # the second form is Label Studio's
LABEL_STUDIO_UPLOAD = re.compile(r"/upload/[0-9]+/[0-9a-f]{8}-([^/]+)$")  # captures the original file name
URL_SIGNATURE = re.compile(r"\?(.*&)?([\w-]*signature|sig)=.*", re.IGNORECASE)
SPLIT_FOLDERS = ("train", "training", "val", "valid", "validation", "test", "testing")
PathsByName = dict[str, list[str]]


class ImageIndex:
    """Finds the images whose paths end most like a name. Case, Unicode form and a missing file ending do not matter.

    A file with the same name may be a mask, a thumbnail or another class's image, so two rules limit the matches:

    - A relative path may have more or fewer leading folders than its image, but not different ones.
    - A URL or full path that ends in cats/1.jpg does not match dogs/1.jpg if there is a folder cats, or if other names
      in the table mention dogs.

    Args:
        paths: The known images, with forward slashes.
        root: The folder where `paths` start.
        other_folders: More folders that are known to exist, for the second rule.
    """

    def __init__(self, paths: Iterable[str], root: str = "", other_folders: Iterable[str] = ()) -> None:
        self._paths = list(paths)
        self._root_parts = _folded_parts(root)
        self._by_name = index_by_file_name(self._paths, fold_file_name)
        folders = {folder for path in self._paths for folder in path.split("/")[:-1]}
        self._folders = set(map(fold_file_name, {*folders, *other_folders}))

    def find(self, names: Sequence[str], table_names: Sequence[str] = ()) -> PathsByName:
        """Return the best matches for each of `names` that has any. `table_names` adds the table's other names."""
        readings = {
            name: list(filter(None, map(_folded_parts, _possible_paths(name)))) for name in (*names, *table_names)
        }
        named_folders = {folder for paths in readings.values() for parts in paths for folder in parts[:-1]}

        def best_matches(name: str) -> list[str]:
            for parts in readings[name]:
                paths = self._by_name.get(parts[-1], [])
                scores = {path: self._match_score(parts, path, is_relative(name), named_folders) for path in paths}
                if best_score := max(scores.values(), default=0):
                    return sorted(path for path, score in scores.items() if score == best_score)
            upload = LABEL_STUDIO_UPLOAD.search(unquote(name))
            return sorted(self._by_upload_name.get(_upload_name(upload[1]), [])) if upload else []

        return {name: paths for name in names if (paths := best_matches(name))}

    def _match_score(self, name_parts: list[str], path: str, is_relative_name: bool, named_folders: set[str]) -> int:
        """Return how many parts a name and a path share at their ends, or 0 if one of the two rules forbids a match."""
        image_parts = [*self._root_parts, *_folded_parts(path)]
        for shared, (named, actual) in enumerate(zip(name_parts[-2::-1], image_parts[-2::-1], strict=False), start=1):
            if named != actual:
                differs_below_root = is_relative_name and shared <= path.count("/")
                names_another_folder = named in self._folders and named not in image_parts
                belongs_to_another_row = actual in named_folders and actual not in name_parts
                return 0 if differs_below_root or names_another_folder or belongs_to_another_row else shared
        if len(name_parts) == len(image_parts):
            return len(name_parts) + 1  # the whole path is the best match
        return min(len(name_parts), len(image_parts))

    @cached_property
    def _by_upload_name(self) -> PathsByName:
        return index_by_file_name(self._paths, _upload_name)


def match_image_names(
    given: Iterable[str], known: Sequence[str], problems: Problems, are_files: bool
) -> dict[str, str]:
    """Match the image names in a table to known images, by the rules of `ImageIndex`.

    Args:
        given: The table's names, after `normalise_path`.
        known: The images that they may mean.
        problems: Collects the names that match several images, and the images that match several names.
        are_files: Whether the known images are files. Then their full paths are compared, so that train/1.jpg does not
            match 1.jpg in the working directory test/.

    Returns:
        The known image for each given name that matches exactly one.
    """
    by_path = {normalise_path(name): name for name in known}
    given = list(dict.fromkeys(given))
    matches = {name: [by_path[name]] for name in given if name in by_path}
    if inexact := [name for name in given if name not in matches]:
        images = defaultdict(list)
        for path, name in by_path.items():
            images[os.path.abspath(name) if are_files and os.path.isfile(name) else path].append(name)
        for name, paths in ImageIndex(images, other_folders=SPLIT_FOLDERS).find(inexact, given).items():
            if not (are_files and _is_another_file(name, paths)):
                matches[name] = [image for path in paths for image in images[path]]
    remedy = "Write more of their paths."
    problems.add_cases("Several images fit a name", describe_ambiguous_names(matches), remedy=remedy)
    remedy = "Write them alike if they are one image."
    problems.add_cases("Several names fit one image", describe_shared_images(matches), remedy=remedy)
    return {name: paths[0] for name, paths in matches.items() if len(paths) == 1}


def describe_ambiguous_names(matches: Mapping[str, Sequence[str]]) -> list[str]:
    """Return a phrase for each name in `matches` that matches several images."""
    return [f"{name!r} fits {short_list(images, 3)}" for name, images in matches.items() if len(images) > 1]


def describe_shared_images(matches: Mapping[str, Sequence[str]]) -> list[str]:
    """Return a phrase for each image that several names match. URLs that differ only in a signature count as one."""
    names_by_image: dict[str, dict[str, str]] = defaultdict(dict)
    for name, images in matches.items():
        if len(images) == 1:
            names_by_image[images[0]][URL_SIGNATURE.sub("", name)] = repr(name)
    return [f"{short_list(names.values(), 3)} fit {image}" for image, names in names_by_image.items() if len(names) > 1]


def normalise_path(name: str) -> str:
    """Return the path `name` with forward slashes and without parts such as `./`. A URL stays as it is."""
    return name if not name or URL.match(name) else posixpath.normpath(name.replace("\\", "/"))


def is_relative(name: str) -> bool:
    """Return True if `name` is neither a URL nor a full path, on Linux or on Windows."""
    return not (URL.match(name) or re.match("([A-Za-z]:)?/", name))


def path_parts(path: str) -> list[str]:
    """Return the folders and the file name in `path`."""
    return [part for part in path.split("/") if part]


def fold_file_name(name: str) -> str:
    """Return `name` in lower case and one Unicode form, since macOS and Windows ignore these differences."""
    return unicodedata.normalize("NFC", name.casefold())


def index_by_file_name(paths: Iterable[str], key: Callable[[str], str]) -> PathsByName:
    """Group `paths` by the `key` of their file names. An image is listed both with and without its ending."""
    index = defaultdict(list)
    for path in paths:
        name = key(path.rpartition("/")[2])
        index[name].append(path)
        if has_image_extension(name):
            index[name.rpartition(".")[0]].append(path)
    return index


def _possible_paths(name: str) -> list[str]:
    """Return the paths that a name may stand for, best first. Download tools differ in how they decode a URL."""
    if not URL.match(name):
        return [name]
    try:
        url = urlsplit(name)
    except ValueError:
        return []
    if "/local-files" in url.path:
        return parse_qs(url.query).get("d", [])
    return list(dict.fromkeys([unquote(url.path), url.path, unquote_plus(url.path)]))


def _folded_parts(path: str) -> list[str]:
    """Return the parts of `path` after `fold_file_name`, without `.` and `..`."""
    return [part for part in path_parts(fold_file_name(path)) if part not in (".", "..")]


def _upload_name(name: str) -> str:
    """Return a file's name as Label Studio stores it after an upload: only letters, digits and `-_.` are kept."""
    return re.sub(r"[^-\w.]", "", fold_file_name(name).strip().replace(" ", "_"))


def _is_another_file(name: str, paths: Sequence[str]) -> bool:
    """Return True if `name` is the full path of an existing file that is not one of `paths`."""
    if not (os.path.isabs(name) and os.path.isfile(name)):
        return False
    return os.path.realpath(name) not in map(os.path.realpath, paths)
