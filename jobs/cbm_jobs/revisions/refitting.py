"""Fits a finished model's linear heads again, with people's changes."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.config import MethodConfig
from cbm_core.methods.sequential import fit_head_for_corrections
from cbm_core.models.bottleneck import Bottleneck, ConceptState
from cbm_core.models.concepts import group_positions
from cbm_core.models.heads import LabelHead
from cbm_core.models.linear_heads import fit_label_head
from cbm_core.models.method import EncodedRows, HeadFitting, LinearHeadsMethod, Method, Predictor
from cbm_core.parts.readers import fit_concept_layer
from cbm_core.schema import Schema
from cbm_jobs.revisions.changes import Changes

MOST_ROWS_OF_A_NEW_CLASS = 200
# These were chosen on the birds' training and val images.
ROW_COUNTS_AS = 0.3  # an added class's row of concepts weighs as much as this many of its images
SHARE_OF_ROOM = 0.85  # a class added without images gains this share of the known classes' lead in logits
CLOSEST_SHARE = 0.001  # that lead is this quantile of the leads in the known classes' images


class Revision(Method[MethodConfig], LinearHeadsMethod):
    """A method that fits a new label head for a trained predictor, with people's changes.

    Args:
        predictor: A `Bottleneck` or a `DirectPredictor` with a linear head. It gets a new head.
        schema: The model's, with any added classes.
        changes: What the new head must respect.
        row_weight: (rows,) that balances the training rows, or None.
        on_true_concepts: Whether the head learns from the true concepts, as in `independent`.
    """

    def __init__(
        self, predictor: Predictor, schema: Schema, changes: Changes, row_weight: Tensor | None, on_true_concepts: bool
    ) -> None:
        super().__init__(MethodConfig(name="revision"), schema, predictor.encoder)
        self.predictor = predictor
        self.changes = changes
        self.row_weight = row_weight
        self.on_true_concepts = on_true_concepts
        weight = predictor.get_parameter("head.layers.0.weight")
        predictor.head = LabelHead(weight.shape[1], schema.label).to(weight.device)
        predictor.logit_factor = None

    def balance_concepts(self, train: EncodedRows) -> None:
        """Fit the concepts' readers again with the rows' weights, since a shortcut can pass through them too."""
        if isinstance(predictor := self.predictor, Bottleneck):
            fit_concept_layer(predictor.concept_head, predictor.layout, train, self.row_weight)
            if predictor.needs_calibration:
                predictor.calibrate(predictor.concepts(train.features).logits.cpu(), train.concepts)

    def solve_heads(self, train: EncodedRows, fitting: HeadFitting) -> None:
        """Fit the label's head on `train` and on made-up rows of the added classes."""
        predictor = self.predictor
        if self.row_weight is not None:
            train = train._replace(weight=self.row_weight * (1 if train.weight is None else train.weight))
        if not isinstance(predictor, Bottleneck):
            fit_label_head(predictor.get_submodule("head"), train, fitting)
            return
        rows = train._replace(features=predictor.concepts(train.features).logits)
        if len(self.changes.added_concepts):
            rows = self._with_added_classes(predictor, rows)
        fitting = fitting._replace(allowed_weights=self._allowed_weights)
        if self.on_true_concepts:
            prior = ConceptState(predictor.layout.prior_logits(rows.concepts).expand(len(rows.label), -1))
            inputs = predictor.head_inputs(prior, predictor.layout.as_units(rows.concepts))
            fit_label_head(predictor.head, rows._replace(features=inputs), fitting)
        else:
            fit_head_for_corrections(predictor, self.schema, rows, fitting)

    @torch.no_grad()
    def favour_added_classes(self, known: EncodedRows) -> None:
        """Raise each added class's bias until it nearly takes one of the `known` rows that the model gets right.

        Concepts are read much less clearly in a class that was never trained on. So its real images would otherwise
        nearly all go to the most similar known class. The more images it has, the less it is raised.
        """
        logits = self.predictor.from_features(known.features).label
        assert logits is not None
        added = len(self.changes.added_concepts)
        logits = logits[logits.argmax(1) == known.label]
        if added and len(logits):
            lead = (logits.amax(1, keepdim=True) - logits[:, -added:]).quantile(CLOSEST_SHARE, 0)
            images = self.changes.added_label.bincount(minlength=added).to(lead)
            self.predictor.get_parameter("head.layers.0.bias")[-added:] += SHARE_OF_ROOM * lead / (1 + images).sqrt()

    def _allowed_weights(self, weight: Tensor) -> Tensor:
        """Return the nearest (outputs, units) weights by which no class reads a concept that is struck out for it.

        A softmax compares the classes, so a concept still speaks against a class if it speaks for all the others. In a
        dense head, the other classes' weights for it therefore add up to 0.
        """
        assert isinstance(self.predictor, Bottleneck)
        is_read = ~self.changes.is_struck.to(weight.device)[:, self.predictor.layout.concept_of_unit]
        weight = weight * is_read
        if self.changes.is_sparse or self.schema.label.is_real:
            return weight
        return weight - is_read * weight.sum(0) / is_read.sum(0).clamp(min=1)

    def _with_added_classes(self, predictor: Bottleneck, train: EncodedRows) -> EncodedRows:
        """Return `train`, whose features are the concepts' logits, with as many rows for each added class as is usual.

        A row takes each group's logits from a training image with the same values in that group, as far as there is
        one. It is then moved towards the class's own images, around which it varies as other classes do.
        """
        generator = torch.Generator().manual_seed(0)
        device = train.label.device
        changes = self.changes
        sizes = train.label.bincount()
        usual_size = int(sizes[sizes > 0].median())
        count = min(usual_size, MOST_ROWS_OF_A_NEW_CLASS)
        class_means = train.features.new_zeros(len(sizes), predictor.layout.width)
        class_means.index_add_(0, train.label, train.features / sizes[train.label, None])
        of_images = predictor.concepts(changes.added_features.to(device)).logits
        mean_weight = 1.0 if train.weight is None else train.weight.mean().item()
        tables = [
            train if train.weight is not None else train._replace(weight=torch.ones(len(train.label), device=device))
        ]
        first = len(self.schema.label.classes) - len(changes.added_concepts)
        for position, values in enumerate(changes.added_concepts.to(device)):
            logits = self._logits_of_similar_images(predictor, train, values, count, generator)
            if len(examples := of_images[changes.added_label.to(device) == position]):
                others = torch.randint(len(train.label), (count,), generator=generator).to(device)
                like_examples = examples.mean(0) + train.features[others] - class_means[train.label[others]]
                logits = logits.lerp(like_examples, len(examples) / (len(examples) + ROW_COUNTS_AS))
            label = train.label.new_full((count,), first + position)
            weight = logits.new_full((count,), mean_weight * usual_size / count)
            fold = None if train.fold is None else torch.arange(count, device=device) % (train.fold.max() + 1)
            tables.append(EncodedRows(logits, label, values.expand(count, -1), weight, fold))
        return EncodedRows._make(
            None if column[0] is None else torch.cat(column) for column in zip(*tables, strict=True)
        )

    def _logits_of_similar_images(
        self, predictor: Bottleneck, train: EncodedRows, values: Tensor, count: int, generator: torch.Generator
    ) -> Tensor:
        """Return (count, units) logits, copied group by group from training rows with concepts close to `values`."""
        layout = predictor.layout
        groups, group_of_concept = group_positions(self.schema.concepts)
        group_of_unit = group_of_concept.to(values.device)[layout.concept_of_unit]
        gap = (layout.as_units(train.concepts) - layout.as_units(values[None])).abs()
        gap = gap.nan_to_num(1).masked_fill(values[layout.concept_of_unit].isnan(), 0)
        logits = train.features.new_empty(count, layout.width)
        for group in range(len(groups)):
            units = group_of_unit == group
            distance = gap[:, units].sum(1)
            nearest = (distance <= distance.kthvalue(min(5, len(distance))).values).nonzero()[:, 0]
            donors = nearest[torch.randint(len(nearest), (count,), generator=generator)]
            logits[:, units] = train.features[donors][:, units]
        return logits


def with_short_rules(changes: Changes, predictor: Bottleneck, concepts: Tensor, added: int) -> Changes:
    """Strike out all but the most unusual concepts for each of the last `added` classes of a sparse model.

    `concepts` has the training rows' values.
    """
    if not (changes.is_sparse and added):
        return changes
    layout = predictor.layout
    units = layout.as_units(concepts)
    spread = (units - units.nanmean(0)).square().nanmean(0).sqrt()
    surprise = ((layout.as_units(changes.added_concepts[-added:]) - units.nanmean(0)) / spread).abs()
    by_concept = surprise.nan_to_num(0, 0) @ F.one_hot(layout.concept_of_unit).float()
    is_struck = changes.is_struck.clone()
    by_concept[is_struck[-added:]] = -1
    length = max(1, int((~is_struck[:-added]).sum(1).max()))
    is_struck[-added:] |= by_concept.argsort(dim=1, descending=True, stable=True).argsort(1) >= length
    return replace(changes, is_struck=is_struck)
