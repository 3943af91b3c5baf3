"""Stores a model's familiarity and track record as tensors, beside the weights in the same file."""

from collections.abc import Mapping

from torch import Tensor

from cbm_core.confidence.familiarity import Familiarity
from cbm_core.confidence.promise import TrackRecord
from cbm_core.storage.tensor_files import Tensors

FAMILIARITY = "familiarity."
TRACK_RECORD = "track_record."


def as_tensors(familiarity: Familiarity | None, record: TrackRecord | None) -> Tensors:
    """Return the tensors of `familiarity` and `record`, under names that no weight has."""
    tensors = familiarity.state_dict(prefix=FAMILIARITY) if familiarity else {}
    return tensors | {TRACK_RECORD + name: tensor for name, tensor in (record._asdict() if record else {}).items()}


def split_tensors(tensors: Mapping[str, Tensor]) -> tuple[Tensors, Familiarity | None, TrackRecord | None]:
    """Return the weights among a file's `tensors`, and what `as_tensors` added to them."""

    def under(prefix: str) -> Tensors:
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

    weights = {name: tensor for name, tensor in tensors.items() if not name.startswith((FAMILIARITY, TRACK_RECORD))}
    familiarity, record = under(FAMILIARITY), under(TRACK_RECORD)
    return weights, Familiarity(familiarity) if familiarity else None, TrackRecord(**record) if record else None
