"""Groups of images, such as one patient's, from the images' paths."""

import re

import pandas as pd

from cbm_core.errors import UserError, some

NO_GROUPS, BY_SUBFOLDER = "none", "subfolder"
NAMES_A_PERSON = re.compile(
    r"(?<![a-z])(?:patient|subject|sub|participant|person|donor)[-_ ]?0*([0-9]+)", re.IGNORECASE
)


def groups_in_paths(places: pd.DataFrame, stated: str | None) -> tuple[pd.Series | None, list[str]]:
    """Each image's group, if there are groups, and a remark if they were not asked for.

    `stated` is `none`, `subfolder`, or a regular expression that finds the group in the path inside a class's folder.
    Without it, groups are used where most of those paths plainly number a patient or subject.
    """
    if stated == NO_GROUPS:
        return None, []
    try:
        pattern = re.compile("^([^/]+)/" if stated == BY_SUBFOLDER else stated) if stated else NAMES_A_PERSON
    except re.error as error:
        raise UserError(f"--group takes {BY_SUBFOLDER}, {NO_GROUPS} or a regular expression: {error}.") from None
    groups = places["inside"].map(lambda path: _found_in(path, pattern))
    is_labelled, is_found = places["label"] != "", groups != ""
    remarks = []
    if stated and (lacking := places["image"][is_labelled & ~is_found].tolist()):
        raise UserError(
            f"--group {stated!r} finds no group for {some(lacking, 3)}. Every image needs one. --group takes "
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
    alone = places["image"].map(lambda name: f"image {name.encode().hex()}")  # no two of these are spelt alike
    return groups.where(is_found, alone), remarks


def _found_in(path: str, pattern: re.Pattern[str]) -> str:
    """What the pattern's parentheses capture, or else all that it matches."""
    found = pattern.search(path)
    return "" if found is None else "/".join(filter(None, found.groups() or [found[0]]))
