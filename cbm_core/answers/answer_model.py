"""People's answers about concepts, and the answer model, which turns an answer into evidence about the label.

In shapes, `k` is the number of concepts, and `units` the width of the bottleneck. `values` counts the possible answers
of all concepts together.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from cbm_core.confidence.promise import TrackRecord
from cbm_core.models.bottleneck import ConceptState, Correctable
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.method import Predictor
from cbm_core.schema import Concept, Record, Schema

Route = Literal["classes", "concepts"]
BIN_EDGES = (-1.15, -0.67, -0.32, 0.0, 0.32, 0.67, 1.15)  # cut a normal z-score into eight equally likely bins
TINY = 1e-12  # keeps a denominator above 0


class AnswerLevels(NamedTuple):
    """A categorical fact about each answer: who gave it, or how certain they were."""

    names: tuple[str, ...]
    codes: Tensor  # (rows, k) positions in `names`


@dataclass(frozen=True)
class ConceptAnswers:
    """Answers about concepts. Each row is what one person says about one image."""

    codes: Tensor  # (rows, k) coded as in `Batch.concepts`, with NaN for no answer
    levels: Mapping[str, AnswerLevels] = field(
        default_factory=dict
    )  # under "annotator" and "certainty", if those are known

    def __getitem__(self, rows: Tensor | slice) -> Self:
        levels = {kind: AnswerLevels(names, codes[rows]) for kind, (names, codes) in self.levels.items()}
        return type(self)(self.codes[rows], levels)

    def only(self, is_kept: Tensor) -> Self:
        """Return a copy that has no answer wherever the mask `is_kept` is false."""
        return type(self)(self.codes.where(is_kept, torch.nan), self.levels)


class PriorPrediction(NamedTuple):
    """What a model predicts from the images alone, before any answer."""

    output: Tensor  # (rows, classes) logits, or (rows,) real values
    state: ConceptState | None  # None if the model has no bottleneck


def predict_prior(predictor: Predictor, features: Tensor) -> PriorPrediction:
    """Run the heads of `predictor` on its encoder's `features`, without any answer."""
    if isinstance(predictor, Correctable):
        state = predictor.concepts(features)
        return PriorPrediction(predictor.label(state), state)
    output = predictor.with_logit_factor(predictor.from_features(features)).label
    assert output is not None
    return PriorPrediction(output, None)


class AnswerSettings(Record):
    """The part of an answer model that is stored as JSON."""

    route: Route = "classes"
    weight: float = 1.0  # how much an average answer counts
    temperature: float = 1.0  # divides the class logits
    concept_temperature: float = 1.0  # divides the concept logits
    trust: dict[str, dict[str, float]] = {}  # noqa: RUF012  a factor on `weight` for each annotator and each certainty
    costs: dict[str, float] = {}  # noqa: RUF012  the cost of asking about a group, where that is not 1
    sure: float = 0.95  # asking stops once the likeliest class has this probability
    is_of_people: bool = False  # whether it was fitted on people's answers
    rows: int = 0  # how many rows of answers, or else of recorded concepts, it was fitted on


class AnswerModel(nn.Module):
    """A model of how people answer, which weighs their answers against the image by one of two routes.

    Each concept has a few possible answers, called its values. Those of a real concept are the bins of its z-score.

    The route through the classes follows the 20-questions game of Branson et al. (2010):

        log p(y | image, answers) = log p(y | image) / temperature + weight × Σ_j log p(answer_j | y) + constant

    It goes around the bottleneck, so the predicted concepts do not change, and the model needs no bottleneck.

    On the route through the concepts, a person either knows a concept or guesses. The label head's input moves from
    the model's value towards the answer, by the probability that the person knew. `weight` multiplies the odds of
    that. A real concept moves by the model's share of the two squared errors. Findings and a real label have only
    this route.
    """

    log_likelihood: Tensor  # (values, classes) log p(answer | class)
    guess: Tensor  # (values,) p(a person guesses, and says this). For a real concept, the answers' squared error
    known: Tensor  # (k,) p(a person knows). For a real concept, the model's squared error
    answer_rate: Tensor  # (k,) how often the question gets an answer
    first_value: Tensor  # (k,) where each concept's values start
    edges: Tensor

    def __init__(self, schema: Schema, settings: AnswerSettings) -> None:
        super().__init__()
        self.settings = settings
        self.track_record: TrackRecord | None = None  # of questioning people about val images, if any have answered
        self.layout = ConceptLayout(schema.concepts)
        self.sizes = [_count_values(concept) for concept in schema.concepts]
        starts = [0, *accumulate(self.sizes)]
        self.spans = [slice(start, start + size) for start, size in zip(starts, self.sizes, strict=False)]
        self.register_buffer("log_likelihood", torch.zeros(starts[-1], len(schema.label.classes)))
        self.register_buffer("guess", torch.ones(starts[-1]))
        self.register_buffer("known", torch.zeros(len(self.sizes)))
        self.register_buffer("answer_rate", torch.ones(len(self.sizes)))
        self.register_buffer("first_value", torch.tensor(starts[:-1]), persistent=False)
        self.register_buffer("edges", torch.tensor(BIN_EDGES), persistent=False)

    def update(self, **settings: Any) -> None:
        """Replace the named fields of `self.settings`."""
        self.settings = self.settings.model_copy(update=settings)

    def value_indices(self, codes: Tensor) -> Tensor:
        """Return the position of each of the (rows, k) `codes` among its concept's values, or 0 for no answer."""
        codes = codes.where(~codes.isnan(), 0)
        return torch.where(self.layout.is_real, (codes[..., None] > self.edges).sum(-1), codes.long())

    def answer_weights(self, answers: ConceptAnswers) -> Tensor:
        """Return how much each answer counts, as (rows, k). An unknown annotator or certainty counts as average."""
        weights = self.settings.weight * (~answers.codes.isnan()).float()
        for kind, levels in answers.levels.items():
            trust = self.settings.trust.get(kind, {})
            weights = weights * torch.tensor([trust.get(name, 1.0) for name in levels.names])[levels.codes]
        return weights

    def beliefs(self, logits: Tensor) -> Tensor:
        """Return the calibrated probabilities for (rows, units) concept `logits`. Real concepts pass through."""
        is_real = self.layout.is_real[self.layout.concept_of_unit]
        return self.layout.probabilities(torch.where(is_real, logits, logits / self.settings.concept_temperature))

    def probability_of(self, logits: Tensor, values: Tensor) -> Tensor:
        """Return the calibrated probability that concept `logits` give to (rows, k) `values`, or 1 for a real one."""
        is_categorical = ~(self.layout.is_binary | self.layout.is_real)
        beliefs = self.beliefs(logits).gather(1, self.layout.first_unit + values * is_categorical)
        return torch.where(self.layout.is_binary & (values == 0), 1 - beliefs, beliefs).where(~self.layout.is_real, 1)

    def shifts(self, logits: Tensor, answers: ConceptAnswers) -> Tensor:
        """Return what part of the way each unit moves from the concept `logits` to the `answers`, as (rows, units)."""
        values = self.value_indices(answers.codes)
        knew = self.answer_weights(answers) * self.known * self.probability_of(logits, values)
        shifts = knew / (knew + self.guess[self.first_value + values] + TINY)
        return shifts.index_select(1, self.layout.concept_of_unit)

    def posterior_concepts(self, logits: Tensor, answers: ConceptAnswers) -> Tensor:
        """Return the (rows, units) probabilities of the concepts, given their `logits` and the `answers`."""
        predicted = self.layout.probabilities(logits)
        if self.settings.route == "classes":
            return predicted
        answered = self.layout.as_units(answers.codes)
        return predicted + self.shifts(logits, answers) * (answered.where(~answered.isnan(), predicted) - predicted)

    def posterior_label(self, predictor: Predictor, prior: PriorPrediction, answers: ConceptAnswers) -> Tensor:
        """Predict the label from the images and the answers together.

        Args:
            predictor: The model whose label head the route through the concepts runs again.
            prior: What that model predicts from the images alone.
            answers: A row for each image.

        Returns:
            (rows, classes) logits, or (rows,) real values.
        """
        if self.settings.route == "classes":
            terms = self.log_likelihood[self.first_value + self.value_indices(answers.codes)]
            return prior.output / self.settings.temperature + (self.answer_weights(answers)[:, None] @ terms)[:, 0]
        assert isinstance(predictor, Correctable)
        assert prior.state is not None
        inputs = predictor.head_inputs(prior.state, None)
        changes = predictor.head_inputs(prior.state, self.layout.as_units(answers.codes)) - inputs
        changes = changes.unflatten(1, (self.layout.width, -1)) * self.shifts(prior.state.logits, answers)[..., None]
        output: Tensor = predictor.head(inputs + changes.flatten(1)) / self.settings.temperature
        return output


def _count_values(concept: Concept) -> int:
    """Return how many different answers a concept has."""
    if concept.kind == "real":
        return len(BIN_EDGES) + 1
    return len(concept.categories) or 2
