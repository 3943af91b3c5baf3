"""What people have said of the concepts that phrases are to label: in the data itself, and in a table of answers."""

from collections.abc import Sequence

import pandas as pd

from cbm_core.errors import UserError, some
from cbm_core.events import Emit
from cbm_core.schema import Concept
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.source import GROUP_SEPARATOR
from cbm_shards.tables.concept_cells import AnswerFile, read_answers


def known_answers(dataset: Dataset, names: Sequence[str], file: AnswerFile | None, emit: Emit) -> pd.DataFrame:
    """The share of yes for each concept, or NaN, indexed by the names of the images that have any answer."""
    concepts = dataset.schema.concepts
    if others := [concept.name for concept in concepts if concept.name in names and concept.kind != "binary"]:
        raise UserError(f"A phrase gives yes or no, and these concepts of the data are of other kinds: {some(others)}.")
    own = {concept.name: position for position, concept in enumerate(concepts) if concept.name in names}
    tables = [pd.DataFrame(columns=names, dtype="float32")]
    for part, split in dataset.parts().values() if own else ():
        values = part.samples(split).annotations.concepts[:, list(own.values())]
        tables.append(pd.DataFrame(values, part.row_images(split).to_pylist(), list(own)).dropna(how="all"))
    if file is not None:
        asked = [Concept(name=name, kind="binary", group=name.partition(GROUP_SEPARATOR)[0]) for name in names]
        table = read_answers(file, asked, dataset.all_image_names(), emit)
        tables.append(pd.DataFrame(table.answers.codes.numpy(), table.images, names))
    return pd.concat(tables).astype("float32").groupby(level=0).mean().dropna(how="all")
