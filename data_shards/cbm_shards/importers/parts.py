"""Adds the clicks of `--parts` to what an importer has read, and says which part each concept belongs to."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from cbm_core.errors import UserError, short_list, suggest
from cbm_core.images.validation import decode_file
from cbm_core.images.viewing import UnusableImage
from cbm_core.parts.names import part_in_name
from cbm_core.schema import Schema
from cbm_core.storage.files import json_digest
from cbm_core.storage.object_store import map_requests
from cbm_shards.format.manifest import Clicks
from cbm_shards.format.source import Source, natural_sorted
from cbm_shards.importers.click_tables import SIZES, ClickTable, read_clicks
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.tables.name_matching import match_image_names

FEWEST_IMAGES = 3
ENOUGH_IMAGES = 10  # drawn splits put so many clicked images in train, if there are that many
MOST_IMAGES = 100
MOST_PARTS = 50
MOST_CLICKS_OF_A_PART = 20  # in one image
TOLERANCE = 0.02  # a click may lie outside its image by this share of the side
NO_PART = "none"


class PartClicks:
    """The clicks of `options.parts`, matched to the `images` that are being packed."""

    def __init__(self, options: TableOptions, images: Sequence[str]) -> None:
        assert options.parts is not None
        if options.test_only:
            raise UserError("--parts is for training. A test set needs none, since the model finds the parts itself.")
        self._stated = options.concept_parts
        self._table: ClickTable = read_clicks(options.parts, options)
        rows, problems, warnings = self._table
        matches = match_image_names(rows["image"].unique(), images, problems, are_files=False)
        problems.raise_if_any()
        if not matches:
            raise UserError(
                f"No image of {problems.origin} is among those to pack. It has {rows['image'].iloc[0]!r}, and they are "
                f"named like {images[0]!r}."
            )
        self._warnings = list(warnings)
        if unmatched := [name for name in rows["image"].unique() if name not in matches]:
            text = f"{len(unmatched):,} of the {rows['image'].nunique():,} images in {problems.origin}"
            self._warnings.append(f"{text} are not among those to pack: {short_list(unmatched, 3)}.")
        self._rows = rows.assign(image=rows["image"].map(matches)).dropna(subset="image").drop_duplicates()

    def with_enough_in_train(
        self, splits: pd.Series, images: pd.Series, groups: pd.Series, is_drawn: pd.Series
    ) -> pd.Series:
        """Move clicked images to train, with their groups, until ten are there. No split is left empty.

        Args:
            splits: Each row's split.
            images: Each row's image.
            groups: Each row's group.
            is_drawn: Marks the rows whose split was drawn. No other row moves.
        """
        splits = splits.copy()
        is_clicked = images.isin(self._rows["image"])
        for group in sorted(groups[is_clicked & is_drawn & splits.isin(["val", "test"])].unique(), key=json_digest):
            if images[is_clicked & (splits == "train")].nunique() >= ENOUGH_IMAGES:
                break
            moves = (groups == group) & splits.isin(["val", "test"])
            if is_drawn[moves].all() and (splits[~moves] == splits[moves].iloc[0]).any():
                splits[moves] = "train"
        return splits

    def add_to(self, source: Source) -> Source:
        """Return `source` with the clicks in its training images, and with each concept's part in its schema."""
        origin = self._table.problems.origin
        rows = self._rows[self._rows["image"].isin(source.rows["image"][source.rows["split"] == "train"])]
        parts = natural_sorted(self._rows["part"].unique())
        if (count := rows["image"].nunique()) < FEWEST_IMAGES:
            raise UserError(
                f"The parts must be clicked in at least {FEWEST_IMAGES} training images, and {origin} has {count}. "
                "Clicks in val or test images, or in images without a label, are not used."
            )
        if len(parts) > MOST_PARTS:
            raise UserError(
                f"{origin} has {len(parts):,} parts, and the limit is {MOST_PARTS}: {short_list(parts, 5)}."
            )
        if lacking := [part for part in parts if part not in set(rows["part"])]:
            raise UserError(f"These parts of {origin} are clicked in no training image: {short_list(lacking)}.")
        if reserved := [part for part in parts if part.casefold() == NO_PART]:
            raise UserError(f"A part cannot be named {reserved[0]!r}. If a part is hidden, leave its row out.")
        rows = rows.iloc[rows["image"].map(json_digest).argsort(kind="stable")]  # the table's order does not matter
        with_every_part = rows.drop_duplicates("part")["image"]
        rows = rows[rows["image"].isin(pd.concat([with_every_part, rows["image"]]).unique()[:MOST_IMAGES])]
        clicks = self._as_fractions(rows, source.read_image)
        schema = with_parts(source.schema, parts, self._stated)
        used = f"{len(clicks):,} of the {self._rows['image'].nunique():,} images of {origin}"
        remark = f"The parts will be learnt from {used}: those in train, and at most {MOST_IMAGES}."
        remarks = (*source.remarks, remark) if len(clicks) < self._rows["image"].nunique() else source.remarks
        notes = (*source.notes, *self._warnings, *_warnings_on_names(schema, clicks))
        return replace(source, schema=schema, clicks=clicks, remarks=remarks, notes=notes)

    def _as_fractions(self, rows: pd.DataFrame, read_image: Callable[[str], bytes]) -> dict[str, Clicks]:
        """Return each image's clicks as fractions of its width and height. Raise if any cannot be right."""
        problems = self._table.problems
        in_pixels = rows["width"].isna()
        if in_pixels.all() and rows[["x", "y"]].max().max() <= 1:
            problems.add("x and y are never above 1. If they are fractions, add the columns width and height, with 1.")
        names = rows["image"][in_pixels].unique()
        sizes = dict(zip(names, map_requests(lambda name: _upright_size(name, read_image), names), strict=True))
        clicks: dict[str, dict[str, list[tuple[float, float]]]] = {}
        outside = []
        for row, image, part, x, y, *stated in rows[["image", "part", "x", "y", *SIZES]].itertuples():
            width, height = sizes[image] if pd.isna(stated[0]) else stated
            if max(abs(x / width - 0.5), abs(y / height - 0.5)) > 0.5 + TOLERANCE:
                outside.append(f"({x:g}, {y:g}) in row {row}, where the image is {width:g} × {height:g}")
            point = round(min(max(x / width, 0), 1), 4), round(min(max(y / height, 0), 1), 4)
            clicks.setdefault(image, {}).setdefault(part, []).append(point)
        remedy = "If they were made on a resized copy, give its size in the columns width and height."
        problems.add_cases("Clicks lie outside their images", outside, remedy=remedy)
        counts = rows.groupby(["image", "part"]).size()
        crowded = [f"{part} in {image}" for image, part in counts.index[counts > MOST_CLICKS_OF_A_PART]]
        problems.add_cases(f"A part has over {MOST_CLICKS_OF_A_PART} clicks in one image", crowded)
        problems.raise_if_any()
        return {
            image: {part: tuple(sorted(points)) for part, points in sorted(by_part.items())}
            for image, by_part in clicks.items()
        }


def _warnings_on_names(schema: Schema, clicks: Mapping[str, Clicks]) -> Iterator[str]:
    """Yield warnings on the parts whose names may be mistyped, or may differ from the concepts' words."""
    counts = Counter(part for of_image in clicks.values() for part in of_image)
    if rare := [part for part in schema.parts if counts[part] == 1]:
        yield f"These parts are clicked in only one training image: {short_list(rare)}. Check their spelling."
    unused = [part for part in schema.parts if all(concept.part != part for concept in schema.concepts)]
    if unused and (whole := [concept.name for concept in schema.concepts if concept.part is None]):
        yield (
            f"No concept has these parts in its name: {short_list(unused)}. That is fine if they only outline the "
            f"object. Otherwise give them concepts with --concept-part. These have no part: {short_list(whole, 3)}."
        )


def _upright_size(name: str, read_image: Callable[[str], bytes]) -> tuple[int, int]:
    """Return the width and height of an image as a viewer shows it."""
    try:
        file = decode_file(read_image(name))
    except (UnusableImage, OSError) as error:
        raise UserError(f"The clicked image {name} cannot be read: {error}.") from None
    height, width = file.pixels.shape[:2]
    return (height, width) if file.orientation >= 5 else (width, height)


def with_parts(schema: Schema, parts: Sequence[str], stated: Mapping[str, str]) -> Schema:
    """Return `schema` with these `parts`. `stated` maps concepts, groups or globs to a part, or to "none"."""
    part_of = {concept.name: part_in_name(concept.name, parts) for concept in schema.concepts}
    for pattern, part in stated.items():
        if part not in parts and part.casefold() != NO_PART:
            raise UserError(f"--concept-part: there is no part {part!r}. {suggest(part, [*parts, NO_PART])}")
        if not (names := schema.concepts_matching(pattern)):
            raise UserError(f"--concept-part: there is no concept {pattern!r}. {suggest(pattern, part_of)}")
        part_of |= dict.fromkeys(names, part if part in parts else None)
    concepts = tuple(concept.model_copy(update={"part": part_of[concept.name]}) for concept in schema.concepts)
    return schema.model_copy(update={"parts": tuple(parts), "concepts": concepts})
