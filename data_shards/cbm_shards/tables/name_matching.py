"""Matches the images that a table names to those of a data set, or to files that were named elsewhere."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from cbm_core.errors import some
from cbm_core.images.folders import has_image_ending
from cbm_shards.problems import Problems
from cbm_shards.tables.file_matching import URL, folded_name

Parts = tuple[str, ...]


def plain_path(name: str) -> str:
    return name if not name or URL.match(name) else posixpath.normpath(name.replace("\\", "/"))


def match_names(given: Iterable[str], known: Sequence[str], problems: Problems, are_files: bool) -> dict[str, str]:
    """A name matches itself, or else the one path that ends with it or that it ends with, in any case.

    A name without a match is left out. Files are known by their full paths, so train/1.jpg is not 1.jpg in test/.
    """
    by_path = {plain_path(name): name for name in known}
    given = list(dict.fromkeys(given))
    matches = {name: by_path[name] for name in given if name in by_path}
    rest = {name: _parts(name) for name in given if name not in matches}
    last_parts, ending_in, whole = {parts[-1] for parts in rest.values()}, defaultdict(list), defaultdict(list)
    for path, name in by_path.items() if rest else ():
        *folders, file = _parts(str(Path(name).absolute()) if are_files and Path(name).is_file() else path)
        for last in {file, file.rpartition(".")[0] if has_image_ending(file) else file} & last_parts:
            whole[*folders, last].append(name)
            for start in range(len(folders) + 1):
                ending_in[*folders[start:], last].append(name)
    several = []
    for name, parts in rest.items():
        shorter = (whole[parts[start:]] for start in range(len(parts)) if parts[start:] in whole)
        if len(fits := whole.get(parts) or ending_in.get(parts) or next(shorter, [])) > 1:
            several.append(f"{name!r} fits {some(fits, 3)}")
        elif fits:
            matches[name] = fits[0]
    problems.add_cases("Several images fit a name", several, remedy="Write more of their paths.")
    claims = defaultdict(list)
    for name, image in matches.items():
        claims[image].append(repr(name))
    shared = [f"{some(names, 3)} fit {image}" for image, names in claims.items() if len(names) > 1]
    problems.add_cases("Several names fit one image", shared, remedy="Write them alike if they are one image.")
    return matches


def _parts(name: str) -> Parts:
    if URL.match(name):
        url = urlsplit(name.replace("[", "%5B").replace("]", "%5D"))
        name = unquote(url.query.removeprefix("d=") if "/local-files" in url.path else url.path)
    return tuple(part for part in folded_name(name).split("/") if part not in ("", ".", "..")) or ("",)
