"""Reads the classes that `cbm revise` adds: their rows of concepts, and any images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cbm_core.errors import UserError, short_list
from cbm_core.events import Emit, Notice
from cbm_core.images.validation import decode_file
from cbm_core.inference.engine import stacked_pixels
from cbm_core.saved.model import SavedModel
from cbm_core.schema import Schema
from cbm_core.storage.files import Location, to_location
from cbm_core.storage.spreadsheets import unescape_formula
from cbm_jobs.answers.answer_tables import encode_concept_columns
from cbm_jobs.prediction.image_batches import image_batches
from cbm_jobs.prediction.image_sources import list_given_images
from cbm_jobs.revisions.changes import Changes
from cbm_shards.format.image_identity import SIGNATURE_BYTES, Signatures, signature
from cbm_shards.importers.concept_tables import LABEL_HEADERS, match_classes
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.table_files import TableFile
from cbm_shards.tables.table_headers import fold_header

MOST_IMAGES = 2000  # of all added classes. With more, pack them and train


class ClassImages(NamedTuple):
    """The images of the added classes."""

    features: Tensor  # (images, encoder.width)
    label: Tensor  # (images,) positions among the added classes
    signatures: Signatures


def read_new_classes(file: TableFile, schema: Schema, emit: Emit) -> tuple[list[str], Tensor]:
    """Return the classes of a table that `schema` lacks, and their (classes, concepts) codes, with NaN for unknown.

    So people can add a row to the table that they packed with. `emit` gets the warnings.
    """
    table = file.read([concept.name for concept in schema.concepts])
    problems = Problems(file.name, table.notes, "read")
    keys = {*LABEL_HEADERS, "name", fold_header(schema.label.name)}
    key = next((header for header in table.headers if fold_header(header) in keys), table.headers[0])
    names = cells.rename_values(table.cells[table.headers.index(key)].rename(key or "class"), unescape_formula)
    if key in [concept.name for concept in schema.concepts]:
        raise UserError(f"{file.name} has no column of the classes' names. Name it 'class'.")
    cells.check_cells(names, problems)
    cells.report_rows(names, names == "", f"{names.name} is blank", "", problems)
    is_known = names.isin(list(match_classes(names.unique(), schema.label.classes)))
    if is_known.all():
        raise UserError(
            f"{file.name} adds no class. The model knows {short_list(names.unique(), 3)} already. To change "
            "a class that you have added, revise the earlier run again."
        )
    table, names = table.without_rows(is_known), names[~is_known]
    cells.report_rows(names, names.duplicated(), "A class has a second row", "Keep one.", problems)
    table, codes, used = encode_concept_columns(table, schema.concepts, file.decimal, problems)
    codes[np.isinf(codes)] = np.nan  # "can't tell"
    is_blank = np.isnan(codes).all(1)
    problems.add_cases("These classes have no concept", list(map(repr, names[is_blank])), remedy="Fill in their rows.")
    problems.raise_if_any()
    warnings = list(table.notes)
    if unused := [header for header in table.headers if header and header not in (key, *used.values())]:
        warnings.append(f"These columns of {file.name} are none of the model's concepts: {short_list(unused)}.")
    for warning in warnings:
        emit(Notice(warning, warning=True))
    return list(names), torch.from_numpy(codes).float()


def refuse_twins(changes: Changes, added: int, schema: Schema, label: Tensor, concepts: Tensor) -> None:
    """Raise if one of the last `added` classes has no images, and nothing in its row that sets it apart from another.

    The two would then take each other's images at random. `label` and `concepts` are those of the training rows. A
    concept does not count if it is struck out, or if it never varied in them.
    """
    first = len(schema.label.classes) - len(changes.added_concepts)
    is_ignored = changes.is_struck.all(0) | (
        concepts.nan_to_num(torch.inf).amin(0) >= concepts.nan_to_num(-torch.inf).amax(0)
    )
    label = torch.cat([label, first + torch.arange(len(changes.added_concepts))])
    concepts = torch.cat([concepts, changes.added_concepts])
    for position in range(len(changes.added_concepts))[-added:]:
        row = changes.added_concepts[position]
        is_same = ((concepts == row) | row.isnan() | is_ignored).all(1) & (label != first + position)
        share_same = label.bincount(is_same.float()) / label.bincount()
        if (changes.added_label != position).all() and (twins := (share_same > 0.5).nonzero()[:, 0].tolist()):
            name, twin = schema.label.classes[first + position], schema.label.classes[twins[0]]
            raise UserError(
                f"{name} has the same concepts as {twin}, among those that the model reads. Fill in one that differs, "
                "or give it --images."
            )


@torch.no_grad()
def read_class_images(folder: Location | None, classes: Sequence[str], model: SavedModel, emit: Emit) -> ClassImages:
    """Pass the images of the added `classes` through the encoder of `model`. `folder` has a folder for each class."""
    sources, labels = [], []
    if folder is not None:
        subfolders = {path.name: path for path in folder.iterdir() if path.is_dir()} if folder.is_dir() else {}
        if not (matches := match_classes(subfolders, classes)):
            raise UserError(f"{folder} must hold a folder with the name of an added class: {short_list(classes, 3)}.")
        for name, matched in sorted(matches.items()):
            of_class, _ = list_given_images(str(subfolders[name]), model)
            sources += of_class
            labels += [classes.index(matched)] * len(of_class)
    if len(sources) > MOST_IMAGES:
        raise UserError(
            f"--images takes at most {MOST_IMAGES:,} images. Pack these {len(sources):,}, and train on them."
        )
    for position, name in enumerate(classes):
        count = labels.count(position)
        emit(
            Notice(f"Adding {name}, from its concepts and {f'{count:,}' if count else 'no'} image{'s' * (count != 1)}.")
        )
    encoder = model.predictor.encoder
    features = [torch.zeros(0, encoder.width)]
    for _, inputs in image_batches(model, sources, False, emit):
        features.append(encoder(stacked_pixels(inputs).to(model.device)).cpu())
    found = [signature(decode_file(to_location(source.name).read_bytes())) for source in sources]
    signatures = np.frombuffer(bytearray().join(found), np.uint8).reshape(-1, SIGNATURE_BYTES)
    return ClassImages(torch.cat(features), torch.tensor(labels, dtype=torch.int64), signatures)
