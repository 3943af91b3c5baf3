"""Puts an image's concept maps where the caller of `predict` wants them: in a picture, or in the result."""

import re
from pathlib import PurePosixPath
from typing import Any

from torch import Tensor

from cbm_core.images.resizing import model_view
from cbm_core.inference.results import LabelAndConcepts
from cbm_core.saved.model import SavedModel
from cbm_core.storage.files import Location, atomic_write, json_digest
from cbm_jobs.prediction.display import format_concept
from cbm_jobs.prediction.image_sources import ImageSource


def output_maps(
    model: SavedModel, folder: bool | Location, source: ImageSource, maps: Tensor, prediction: LabelAndConcepts
) -> Any:
    """Write one image's maps as a picture in `folder` and return its path. If `folder` is True, return the arrays."""
    concepts = model.schema.concepts
    if isinstance(folder, bool):
        return {concept.name: concept_map for concept, concept_map in zip(concepts, maps.numpy(), strict=True)}
    from cbm_jobs.prediction.map_sheets import TILE_SIDE, draw_map_sheet  # matplotlib is slow to import

    captions = [
        (concept.name, format_concept(prediction["concepts"][concept.name], concept.kind == "binary"))
        for concept in concepts
    ]
    view = model_view(source.read(), TILE_SIDE, model.config.crop_fraction)
    path = _sheet_path(folder, str(source.name))
    with atomic_write(path) as scratch:
        scratch.write_bytes(draw_map_sheet(view, maps.numpy(), captions))
    return str(path)


def _sheet_path(folder: Location, image: str) -> Location:
    """Return the file for an image's maps. A digest in its name keeps apart images of one name in several folders."""
    stem = re.sub(r"[^\w.-]", "_", PurePosixPath(image).stem)[:50]
    return folder / f"{stem}-{json_digest(image)[:8]}.jpg"
