"""Find what a user may not expect in a packed data set: missing values, copies, constant columns and free text."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from cbm_core.errors import short_list
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.image_identity import DIGEST_BYTES, content_keys, keys_in_several_sets
from cbm_shards.format.source import concept_column, finding_column, is_identifier, privileged_column

MOSTLY_UNIQUE = 0.5
MANY_CATEGORIES = 50
SENTENCE = re.compile(r"\S+(\s+\S+){3,}")
EXAMPLES = 5


class ColumnChecks(NamedTuple):
    """The result of `check_columns`."""

    missing: dict[str, dict[str, int]]  # counts of empty cells, under "findings", "concepts" or "privileged", by column
    warnings: list[str]


def check_columns(dataset: Dataset) -> ColumnChecks:
    """Count the missing values in the concept and privileged columns of `dataset`, and warn of odd columns.

    A column is odd if it is constant, or if it looks like free text.
    """
    schema = dataset.schema
    missing = Counter[str]()
    columns = {concept_column(c.name): ("concepts", c.name, c.categories) for c in schema.concepts}
    columns |= {privileged_column(p.name): ("privileged", p.name, p.categories) for p in schema.privileged}
    columns |= {finding_column(name): ("findings", name, ()) for name in schema.label.findings}
    values: dict[str, set[object]] = defaultdict(set)  # only enough to tell whether a column varies
    for holder, split in dataset.parts().values() if columns else ():
        for part in holder.row_batches(split, list(columns)):
            for stored, column in zip(part.schema.names, part.columns, strict=True):
                known = column.filter(pc.invert(pc.is_null(column, nan_is_null=True)))
                missing[stored] += len(column) - len(known)
                if len(values[stored]) < 2:
                    values[stored].update(known.unique()[:2].to_pylist())

    rows = sum(split.rows for split in dataset.manifest.stored_splits.values())
    warnings = []
    if rows > 1 and (constant := [name for stored, (_, name, _) in columns.items() if len(values[stored]) == 1]):
        warnings.append(f"These columns have the same value wherever they have one: {short_list(constant)}.")
    texts = [
        name
        for stored, (_, name, categories) in columns.items()
        if _is_free_text(name, categories, rows - missing[stored])
    ]
    if texts:
        warnings.append(
            f"These columns are read as categories, but look like free text, since few values repeat: "
            f"{short_list(texts)}. Leave them out, unless that is meant."
        )
    counts: dict[str, dict[str, int]] = {"concepts": {}, "privileged": {}}
    for stored, (role, name, _) in columns.items():
        counts.setdefault(role, {})[name] = missing[stored]
    return ColumnChecks(counts, warnings)


def _is_free_text(name: str, categories: tuple[str, ...], rows: int) -> bool:
    """Return True if a column's `categories` rarely repeat in its `rows`, and are sentences or very many."""
    if len(categories) <= max(2, MOSTLY_UNIQUE * rows):
        return False
    are_sentences = sum(map(bool, map(SENTENCE.fullmatch, categories))) > len(categories) / 2
    return are_sentences or (len(categories) > MANY_CATEGORIES and not is_identifier(name))


def warn_of_copies_across_splits(dataset: Dataset) -> Iterator[str]:
    """Yield a warning, with examples, if identical images occur in different splits of `dataset`."""
    parts = dataset.parts()
    if dataset.schema.embedding:
        keys = [part.signatures(split)[:, :DIGEST_BYTES].copy().view(np.int64)[:, 0] for part, split in parts.values()]
    else:
        keys = content_keys([part.samples(split) for part, split in parts.values()])
    if not len(shared := keys_in_several_sets(keys)):
        return
    copies = defaultdict(list)
    for (shown, (part, split)), split_keys in zip(parts.items(), keys, strict=True):
        samples = np.flatnonzero(np.isin(split_keys, shared))
        for key, name in zip(split_keys[samples], part.image_names(split).take(samples).to_pylist(), strict=True):
            copies[key].append(f"{name} ({shown})")
    cases = sorted(" = ".join(names[:3]) for names in copies.values())
    more = f"; and {len(cases) - EXAMPLES:,} more" if len(cases) > EXAMPLES else ""
    yield (
        f"Identical images in different splits flatter the scores. Sets of them: {len(cases):,}. "
        f"{'; '.join(cases[:EXAMPLES])}{more}."
    )
