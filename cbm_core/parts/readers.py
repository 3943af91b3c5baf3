"""The layer that reads each concept from the features of its own part, and its solver."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.encoder import Encoder
from cbm_core.models.linear_fit import HeldOut
from cbm_core.models.linear_heads import fit_concept_head
from cbm_core.models.method import EncodedRows
from cbm_core.parts.names import meaning_without_part
from cbm_core.schema import Concept, Schema

MOST_ROWS_TO_SHARE = 2**15  # over all parts together


def slots_of(schema: Schema) -> list[int]:
    """Return where each concept is read: 0 for the whole object, 1 for the first part, and so on."""
    return [0 if concept.part is None else 1 + schema.parts.index(concept.part) for concept in schema.concepts]


class PartReaders(nn.Linear):
    """A linear layer in which each unit reads one slot of a `PartEncoder`'s φ: its part's, or else the object's."""

    slot_of_unit: Tensor  # (units,)

    def __init__(self, width: int, schema: Schema) -> None:
        layout = ConceptLayout(schema.concepts)
        super().__init__(width, layout.width)
        self.concepts = schema.concepts
        self.slots = slots_of(schema)
        self.register_buffer("slot_of_unit", torch.tensor(self.slots)[layout.concept_of_unit], persistent=False)

    def by_slot(self, features: Tensor) -> Tensor:
        """Return φ as (rows, slots, width)."""
        return torch.unflatten(features, 1, (features.shape[1] // self.in_features, self.in_features))

    def forward(self, input: Tensor) -> Tensor:
        """Return the (rows, units) logits for φ."""
        at_every_slot = super().forward(self.by_slot(input))
        return at_every_slot.gather(1, self.slot_of_unit.expand(input.shape[0], 1, -1))[:, 0]


def concept_layer(encoder: Encoder, schema: Schema) -> nn.Linear:
    """Return the layer from the features of `encoder` to the units of the concepts of `schema`."""
    if encoder.gives_parts:
        return PartReaders(encoder.object_width, schema)
    return nn.Linear(encoder.width, sum(concept.width for concept in schema.concepts))


@torch.no_grad()
def fit_concept_layer(
    layer: nn.Linear, layout: ConceptLayout, train: EncodedRows, row_weight: Tensor | None = None
) -> HeldOut | None:
    """Fit a `concept_layer`, with the arguments and the result of `fit_concept_head`.

    Concepts that say the same of different parts, such as "black", first get one reader for all those parts. Each then
    learns only how it differs from that. So they work better on classes that they have not seen.
    """
    if not isinstance(layer, PartReaders):
        return fit_concept_head(layer, layout, train, row_weight)
    features = layer.by_slot(train.features)
    shared = _fit_shared_readers(layer, layout, train, row_weight)
    held_out = features.new_full((len(features), layout.width), torch.nan)
    for slot in dict.fromkeys(layer.slots):
        positions = [position for position, other in enumerate(layer.slots) if other == slot]
        units = (layer.slot_of_unit == slot).nonzero()[:, 0]
        rows = train._replace(features=features[:, slot], concepts=train.concepts[:, positions])
        concepts = [layer.concepts[position] for position in positions]
        reader, of_slot = _fit_reader(concepts, rows, row_weight, offset=rows.features @ shared[units].T)
        layer.weight[units] = shared[units] + reader.weight
        layer.bias[units] = reader.bias
        if of_slot:
            held_out[of_slot.rows[:, None], units] = of_slot.outputs
    is_held_out = ~held_out.isnan()
    if not len(rows_held_out := is_held_out.any(1).nonzero()[:, 0]):
        return None
    return HeldOut(rows_held_out, held_out.where(is_held_out, layer(train.features))[rows_held_out])


def _fit_reader(
    concepts: Sequence[Concept], rows: EncodedRows, row_weight: Tensor | None, offset: Tensor | None = None
) -> tuple[nn.Linear, HeldOut | None]:
    """Return a new layer that is fitted to these `concepts`, and its held-out logits."""
    layout = ConceptLayout(concepts).to(rows.features.device)
    layer = nn.utils.skip_init(nn.Linear, rows.features.shape[1], layout.width, device=rows.features.device)
    layer.weight.zero_()
    layer.bias.zero_()
    return layer, fit_concept_head(layer, layout, rows, row_weight, offset)


def _fit_shared_readers(
    layer: PartReaders, layout: ConceptLayout, train: EncodedRows, row_weight: Tensor | None
) -> Tensor:
    """Return (units, width) the weights that each concept shares with those of other parts, or 0 if it shares none."""
    by_meaning: dict[object, dict[int, int]] = defaultdict(dict)  # for each meaning and slot, a concept's position
    for position, (concept, slot) in enumerate(zip(layer.concepts, layer.slots, strict=True)):
        if slot:
            by_meaning[meaning_without_part(concept)].setdefault(slot, position)
    families = [family for family in by_meaning.values() if len(family) > 1]
    shared = torch.zeros_like(layer.weight)
    if not families:
        return shared

    slots = sorted({slot for family in families for slot in family})
    known = (~train.concepts.isnan()).any(1).nonzero()[: MOST_ROWS_TO_SHARE // len(slots), 0]
    values = train.concepts.new_full((len(slots), len(known), len(families)), torch.nan)
    for column, family in enumerate(families):
        for slot, position in family.items():
            values[slots.index(slot), :, column] = train.concepts[known, position]
    repeated = known.repeat(len(slots))
    stacked = EncodedRows(
        layer.by_slot(train.features[known])[:, slots].transpose(0, 1).flatten(0, 1),
        train.label[repeated],
        values.flatten(0, 1),
        fold=None if train.fold is None else train.fold[repeated],
    )
    examples = [layer.concepts[next(iter(family.values()))] for family in families]
    fitted, _ = _fit_reader(examples, stacked, None if row_weight is None else row_weight[repeated])
    for family, units in zip(families, ConceptLayout(examples).units, strict=True):
        for position in family.values():
            shared[layout.units[position]] = fitted.weight[units]
    return shared
