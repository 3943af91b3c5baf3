"""Images that have the same bytes under different names."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def identical_images(sizes: Mapping[str, int], read: Callable[[str], bytes]) -> list[list[str]]:
    """Only files that share their size with another are read."""
    counts, by_content = Counter(sizes.values()), defaultdict(list)
    for name in sorted(name for name, size in sizes.items() if counts[size] > 1):
        try:
            by_content[hashlib.sha256(read(name)).digest()].append(name)
        except OSError:  # packing names it, with the other images that cannot be read
            continue
    return [names for names in by_content.values() if len(names) > 1]


def joined_units(units: pd.Series, images: pd.Series, identical: Sequence[Sequence[str]]) -> pd.Series:
    """Units that share an image become one, under the first of their names."""
    unit, names = pd.factorize(units.astype(str), sort=True)
    unit_of = dict(zip(images, unit, strict=True))
    pairs = np.array([(unit_of[copies[0]], unit_of[copy]) for copies in identical for copy in copies[1:]])
    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(names), len(names)))
    component = connected_components(links, directed=False)[1]
    first = np.unique(component, return_index=True)[1]
    return pd.Series(names[first[component[unit]]], units.index)
