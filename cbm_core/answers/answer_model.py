"""People's answers about concepts, and the model of how they answer, which turns an answer into evidence."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from cbm_core.models.bottleneck import ConceptState, Correctable
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.method import Predictor
from cbm_core.schema import Record, Schema

Route = Literal["classes", "concepts"]
BIN_EDGES = (-1.15, -0.67, -0.32, 0.0, 0.32, 0.67, 1.15)  # of a z-score: eight equally likely bins, if it is normal
SURE = 0.95
TINY = 1e-12


class Levels(NamedTuple):
    """Who gave each answer, or how certain they were of it."""

    names: tuple[str, ...]
    codes: Tensor  # (rows, k) positions in `names`


@dataclass(frozen=True)
class Answers:
    """A row is what one person says of one image."""

    codes: Tensor  # (rows, k) as in `Batch.concepts`, with NaN for no answer
    levels: Mapping[str, Levels] = field(default_factory=dict)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(self.codes[rows], {k: Levels(own.names, own.codes[rows]) for k, own in self.levels.items()})

    def only(self, is_kept: Tensor) -> Self:
        return type(self)(self.codes.where(is_kept, torch.nan), self.levels)


class View(NamedTuple):
    """What a model makes of some images before any answer."""

    output: Tensor
    state: ConceptState | None  # None if it has no bottleneck


def view_of(predictor: Predictor, features: Tensor) -> View:
    if isinstance(predictor, Correctable):
        return View(predictor.label(state := predictor.concepts(features)), state)
    output = predictor.from_features(features).label
    assert output is not None
    return View(output, None)


class AnswerSettings(Record):
    route: Route = "classes"
    weight: float = 1.0
    temperature: float = 1.0
    concept_temperature: float = 1.0
    trust: dict[str, dict[str, float]] = {}  # noqa: RUF012  a factor for each annotator and each certainty
    costs: dict[str, float] = {}  # noqa: RUF012  of asking a group, where that is not 1
    sure: float = SURE
    is_of_people: bool = False  # whether it was fitted on people's answers
    rows: int = 0  # that it was fitted on, of answers or else of recorded concepts


class AnswerModel(nn.Module):
    """Each concept has a few values that can be said of it. A real one's are bins.

    By the route of the classes, each answer adds its log-likelihood to the class logits. By the route of the concepts,
    a person either knows the concept or guesses, and the label head's input moves by the chance that they knew.
    """

    log_likelihood: Tensor  # (values, classes)
    guess: Tensor  # (values,) the chance of guessing and saying it. For a real concept, the answers' squared error
    known: Tensor  # (k,) the chance of knowing. For a real concept, the model's squared error
    answer_rate: Tensor  # (k,) how often the question gets an answer
    first_value: Tensor
    edges: Tensor

    def __init__(self, schema: Schema, settings: AnswerSettings) -> None:
        super().__init__()
        self.settings, self.layout = settings, ConceptLayout(schema.concepts)
        self.sizes = [len(BIN_EDGES) + 1 if c.kind == "real" else len(c.categories) or 2 for c in schema.concepts]
        starts = [0, *accumulate(self.sizes)]
        self.spans = [slice(start, start + size) for start, size in zip(starts, self.sizes, strict=False)]
        self.register_buffer("log_likelihood", torch.zeros(starts[-1], len(schema.label.classes)))
        self.register_buffer("guess", torch.ones(starts[-1]))
        self.register_buffer("known", torch.zeros(len(self.sizes)))
        self.register_buffer("answer_rate", torch.ones(len(self.sizes)))
        self.register_buffer("first_value", torch.tensor(starts[:-1]), persistent=False)
        self.register_buffer("edges", torch.tensor(BIN_EDGES), persistent=False)

    def update(self, **settings: Any) -> None:
        """Change some of the settings."""
        self.settings = self.settings.model_copy(update=settings)

    def values(self, codes: Tensor) -> Tensor:
        """Each answer's position among its concept's values. It is 0 where there is no answer."""
        codes = codes.where(~codes.isnan(), 0)
        return torch.where(self.layout.is_real, (codes[..., None] > self.edges).sum(-1), codes.long())

    def weights(self, answers: Answers) -> Tensor:
        """(rows, k): how much each answer counts. An unknown annotator or certainty counts as an average one."""
        weights = self.settings.weight * (~answers.codes.isnan()).float()
        for kind, levels in answers.levels.items():
            trust = self.settings.trust.get(kind, {})
            weights = weights * torch.tensor([trust.get(name, 1.0) for name in levels.names])[levels.codes]
        return weights

    def beliefs(self, logits: Tensor) -> Tensor:
        """The model's own probabilities of the concepts, calibrated. Real concepts pass through."""
        is_real = self.layout.is_real[self.layout.concept_of_unit]
        return self.layout.probabilities(torch.where(is_real, logits, logits / self.settings.concept_temperature))

    def belief_in(self, logits: Tensor, values: Tensor) -> Tensor:
        """(rows, k): the model's probability of these values, and 1 for real concepts."""
        is_categorical = ~(self.layout.is_binary | self.layout.is_real)
        beliefs = self.beliefs(logits).gather(1, self.layout.first_unit + values * is_categorical)
        return torch.where(self.layout.is_binary & (values == 0), 1 - beliefs, beliefs).where(~self.layout.is_real, 1)

    def shares(self, logits: Tensor, answers: Answers) -> Tensor:
        """(rows, units): how far each unit moves from the model's belief to the answer."""
        values = self.values(answers.codes)
        knew = self.weights(answers) * self.known * self.belief_in(logits, values)
        shares = knew / (knew + self.guess[self.first_value + values] + TINY)
        return shares.index_select(1, self.layout.concept_of_unit)

    def concepts(self, logits: Tensor, answers: Answers) -> Tensor:
        """The bottleneck's units after the answers. By the route of the classes, answers leave them alone."""
        units = self.layout.probabilities(logits)
        if self.settings.route == "classes":
            return units
        said = self.layout.as_units(answers.codes)
        return units + self.shares(logits, answers) * (said.where(~said.isnan(), units) - units)

    def label(self, predictor: Predictor, view: View, answers: Answers) -> Tensor:
        """Class logits, or a real value, given the image and the answers."""
        if self.settings.route == "classes":
            terms = self.log_likelihood[self.first_value + self.values(answers.codes)]
            return view.output / self.settings.temperature + (self.weights(answers)[:, None] @ terms)[:, 0]
        assert isinstance(predictor, Correctable) and view.state is not None  # noqa: PT018
        own = predictor.head_inputs(view.state, None)
        changes = predictor.head_inputs(view.state, self.layout.as_units(answers.codes)) - own
        changes = changes.unflatten(1, (self.layout.width, -1)) * self.shares(view.state.logits, answers)[..., None]
        output: Tensor = predictor.head(own + changes.flatten(1)) / self.settings.temperature
        return output
