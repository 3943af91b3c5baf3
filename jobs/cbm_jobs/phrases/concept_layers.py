"""A layer of concepts: a data set's own annotations, with binary concepts added or filled in."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cbm_core.schema import Concept
from cbm_core.storage.files import Location
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.manifest import UNLABELLED
from cbm_shards.format.source import GROUP_SEPARATOR, concept_column
from cbm_shards.packing.layers import layer_manifest, seen_from
from cbm_shards.packing.shard_writer import write_parquet

Values = tuple[NDArray[Any], NDArray[np.bool_]]  # (images, concepts) yes or no, and where that is the model's


def write_concept_layer(
    base: Dataset, out: Location, names: Sequence[str], model: str, values_of: Callable[[str], Values]
) -> None:
    """A row keeps any value that it has. A concept is marked as the model's if that gave any of its values."""
    splits, is_of_model = {}, np.zeros(len(names), np.bool_)
    for name, (part, split) in base.parts().items():
        rows, images = part.rows(split), part.samples(split).annotations.images
        values, by_model = values_of(name)
        columns = dict(zip(rows.column_names, rows.columns, strict=True))
        for n, column in enumerate(map(concept_column, names)):
            own = columns.get(column, pa.chunked_array([pa.nulls(len(rows), pa.int8())])).cast(pa.int8())
            is_of_model[n] |= (own.is_null().to_numpy() & by_model[images, n]).any()
            columns[column] = own.fill_null(pa.array(values[images, n], pa.bool_()).cast(pa.int8()))
        written = write_parquet(out, f"annotations/{name}.parquet", pa.table(columns))
        splits[name] = seen_from(out, base, part.split(split)).model_copy(update={"annotations": written})
    concepts = {concept.name: concept for concept in base.schema.concepts}
    for name, is_marked in zip(names, is_of_model, strict=True):
        group = concepts[name].group if name in concepts else name.partition(GROUP_SEPARATOR)[0]
        concepts[name] = Concept(name=name, kind="binary", group=group, labelled_by=model if is_marked else None)
    schema = base.schema.model_copy(update={"concepts": tuple(concepts.values())})
    unlabelled = splits.pop(UNLABELLED, None)
    layer_manifest(out, base, splits=splits, unlabelled=unlabelled, columns=schema).write(out)
