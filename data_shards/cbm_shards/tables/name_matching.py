"""Matches the images that a table names to those of a data set, or to files that were named elsewhere."""

# os.path answers False for a name that no file could have, where pathlib raises.
# ruff: noqa: PTH100, PTH113, PTH117

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence

from cbm_core.errors import some
from cbm_shards.problems import Problems
from cbm_shards.tables.file_matching import URL, ImageIndex, names_sharing_an_image

SPLIT_FOLDERS = ("train", "training", "val", "valid", "validation", "test", "testing")


def plain_path(name: str) -> str:
    return name if not name or URL.match(name) else posixpath.normpath(name.replace("\\", "/"))


def match_names(given: Iterable[str], known: Sequence[str], problems: Problems, are_files: bool) -> dict[str, str]:
    """For each `given` name, the `known` image that it means, by the rules of `ImageIndex`.

    A name without a match is left out, and an ambiguous one goes to `problems`. With `are_files`, the known images
    are files, and are compared by their full paths: train/1.jpg is not 1.jpg in the working directory test/.
    """
    by_path = {plain_path(name): name for name in known}
    given = list(dict.fromkeys(given))
    found = {name: [by_path[name]] for name in given if name in by_path}
    if rest := [name for name in given if name not in found]:
        images = defaultdict(list)
        for path, name in by_path.items():
            images[os.path.abspath(name) if are_files and os.path.isfile(name) else path].append(name)
        for name, paths in ImageIndex(images, other_folders=SPLIT_FOLDERS).find(rest, given).items():
            if not (are_files and _is_another_file(name, paths)):
                found[name] = [image for path in paths for image in images[path]]
    several = [f"{name!r} fits {some(fits, 3)}" for name, fits in found.items() if len(fits) > 1]
    problems.add_cases("Several images fit a name", several, remedy="Write more of their paths.")
    remedy = "Write them alike if they are one image."
    problems.add_cases("Several names fit one image", names_sharing_an_image(found), remedy=remedy)
    return {name: fits[0] for name, fits in found.items() if len(fits) == 1}


def _is_another_file(name: str, paths: Sequence[str]) -> bool:
    if not (os.path.isabs(name) and os.path.isfile(name)):
        return False
    return os.path.realpath(name) not in map(os.path.realpath, paths)
