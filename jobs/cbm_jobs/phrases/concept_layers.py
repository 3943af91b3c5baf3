"""Writes a layer of concepts: a data set's annotations, with binary concepts added or filled in."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cbm_core.parts.names import part_in_name
from cbm_core.schema import GROUP_SEPARATOR, Concept
from cbm_core.storage.files import Location
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.manifest import UNLABELLED
from cbm_shards.format.source import concept_column
from cbm_shards.packing.layers import layer_manifest, split_for_layer
from cbm_shards.packing.shard_writer import write_parquet


class PhraseValues(NamedTuple):
    """Yes or no for each image of one part of the data, and each new concept."""

    is_yes: NDArray[np.bool_]  # (images, concepts)
    is_from_model: NDArray[np.bool_]  # (images, concepts) false where the value is people's answer


def write_concept_layer(
    base: Dataset, out: Location, names: Sequence[str], model: str, values_of: Callable[[str], PhraseValues]
) -> None:
    """Write a layer in which every row has a value for some binary concepts. A row keeps any value that it has already.

    Args:
        base: The data set under the layer.
        out: The layer's folder.
        names: The concepts to add, or to fill in.
        model: The model's name. A concept is marked as labelled by it if any of its values comes from the model.
        values_of: Returns the values for a part of `base`, given its name: a split's, or that of the unlabelled images.
    """
    splits = {}
    is_model_labelled = np.zeros(len(names), np.bool_)
    for part_name, (part, split) in base.parts().items():
        rows = part.rows(split)
        image_of_row = part.samples(split).annotations.images
        is_yes, is_from_model = values_of(part_name)
        columns = dict(zip(rows.column_names, rows.columns, strict=True))
        for position, column in enumerate(map(concept_column, names)):
            stored = columns.get(column, pa.chunked_array([pa.nulls(len(rows), pa.int8())])).cast(pa.int8())
            is_model_labelled[position] |= (stored.is_null().to_numpy() & is_from_model[image_of_row, position]).any()
            columns[column] = stored.fill_null(pa.array(is_yes[image_of_row, position], pa.bool_()).cast(pa.int8()))
        written = write_parquet(out, f"annotations/{part_name}.parquet", pa.table(columns))
        splits[part_name] = split_for_layer(out, base, part.split(split)).model_copy(update={"annotations": written})

    concepts = {concept.name: concept for concept in base.schema.concepts}
    for name, is_marked in zip(names, is_model_labelled, strict=True):
        group = concepts[name].group if name in concepts else name.partition(GROUP_SEPARATOR)[0]
        seen_at = concepts[name].part if name in concepts else part_in_name(name, base.schema.parts)
        labelled_by = model if is_marked else None
        concepts[name] = Concept(name=name, kind="binary", group=group, labelled_by=labelled_by, part=seen_at)
    schema = base.schema.model_copy(update={"concepts": tuple(concepts.values())})
    unlabelled = splits.pop(UNLABELLED, None)
    layer_manifest(out, base, splits=splits, unlabelled=unlabelled, columns=schema).write(out)
