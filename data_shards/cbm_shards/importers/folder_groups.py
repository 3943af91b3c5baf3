"""Finds groups of images, such as one patient's, in the images' paths."""

import re

import pandas as pd

from cbm_core.errors import UserError, short_list

NO_GROUPS = "none"
BY_SUBFOLDER = "subfolder"
NUMBERED_PERSON = re.compile(
    r"(?<![a-z])(?:patient|subject|sub|participant|person|donor)[-_ ]?0*([0-9]+)", re.IGNORECASE
)


def find_groups_in_paths(places: pd.DataFrame, stated: str | None) -> tuple[pd.Series | None, list[str]]:
    """Find each image's group in its path inside its class's folder. The same name in two classes is one group.

    Args:
        places: An `ImagePlace` for each image.
        stated: "none", "subfolder", or a regular expression that finds the group. By default groups are used if at
            least half of the paths have a name such as patient_12.

    Returns:
        Each image's group, or None if there are no groups. Then a remark, if groups were found without being asked for.
    """
    if stated == NO_GROUPS:
        return None, []
    expression = "^([^/]+)/" if stated == BY_SUBFOLDER else stated
    try:
        pattern = re.compile(expression) if expression else NUMBERED_PERSON
    except re.error as error:
        raise UserError(f"--group takes {BY_SUBFOLDER}, {NO_GROUPS} or a regular expression: {error}.") from None
    groups = places["inside"].map(lambda path: _group_in_path(path, pattern))
    is_labelled = places["label"] != ""
    is_found = groups != ""
    remarks = []
    if stated and (lacking := places["image"][is_labelled & ~is_found].tolist()):
        raise UserError(
            f"--group {stated!r} finds no group for {short_list(lacking, 3)}. Every image needs one. --group takes "
            f"{BY_SUBFOLDER}, or a regular expression for the path inside a class's folder, such as '^(p[0-9]+)_'."
        )
    if not stated:
        found = groups[is_labelled & is_found]
        are_classes = (found.groupby(places["label"]).nunique() <= 1).all()
        if len(found) < is_labelled.sum() / 2 or found.is_unique or are_classes:
            return None, []
        remarks.append(
            f"Paths such as {places['image'][found.index[0]]} number a patient or subject, whose images stay in one "
            f"split. To ignore that, add --group {NO_GROUPS}."
        )
    # Any other image is a group by itself. In hexadecimal, A.jpg and a.jpg do not look like two spellings of one group.
    alone = places["image"].map(lambda name: f"image {name.encode().hex()}")
    return groups.where(is_found, alone), remarks


def _group_in_path(path: str, pattern: re.Pattern[str]) -> str:
    """Return what the pattern's parentheses capture in `path`, or else all that it matches, or else an empty text."""
    found = pattern.search(path)
    return "" if found is None else "/".join(filter(None, found.groups() or [found[0]]))
