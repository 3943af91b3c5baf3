"""The uses of an answer. In each, a group's answers add one term to a sum, from which the label follows.

So answering groups one by one costs no more than answering them all. The report's script does the same sums.
"""

from functools import cached_property, reduce
from itertools import groupby
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.answers.answer_model import AnswerModel, Answers, View
from cbm_core.answers.head_updates import HeadUpdates
from cbm_core.models.bottleneck import Correctable
from cbm_core.models.concepts import group_positions
from cbm_core.models.method import Predictor
from cbm_core.schema import Schema

UseName = Literal["override", "evidence"]
USES = get_args(UseName)
MOST_OUTCOMES = 64  # a group with more ways to be answered is taken in parts


class Use:
    width: int  # of the sum
    numbers_per_row: int  # the most that are held at once

    def __init__(self, schema: Schema) -> None:
        self.groups, self.group_of_concept = group_positions(schema.concepts)

    def start(self, view: View) -> Tensor:
        """(rows, width): the sum before any answer."""
        raise NotImplementedError

    def terms(self, view: View, answers: Answers) -> Tensor:
        """(rows, groups, width)"""
        raise NotImplementedError

    def label(self, total: Tensor) -> Tensor:
        raise NotImplementedError


class Override(Use):
    """The answer replaces the concept."""

    def __init__(self, predictor: Correctable, schema: Schema) -> None:
        Use.__init__(self, schema)
        self.predictor = predictor
        self.head = HeadUpdates(predictor, self.group_of_concept[predictor.layout.concept_of_unit])
        self.width = self.head.first.out_features
        widest = max(self.width, len(schema.label.classes))
        self.numbers_per_row = max((len(self.groups) + 1) * widest, self.head.first.in_features)

    def start(self, view: View) -> Tensor:
        assert view.state is not None
        total: Tensor = self.head.first(self.predictor.head_inputs(view.state, None))
        return total

    def terms(self, view: View, answers: Answers) -> Tensor:
        return self._terms(self.head, view, answers)

    def _terms(self, head: HeadUpdates, view: View, answers: Answers, shares: Tensor | None = None) -> Tensor:
        assert view.state is not None
        inputs, truth = self.predictor.head_inputs(view.state, None), self.predictor.layout.as_units(answers.codes)
        return head.terms(view.state, inputs, truth, shares)

    def label(self, total: Tensor) -> Tensor:
        return self.head.label(total)


class Evidence(Use):
    """The answer is weighed against what the model saw."""

    model: AnswerModel

    def information(self, view: View, total: Tensor) -> Tensor:
        """(rows, groups): what each group's answers are expected to tell of the label."""
        raise NotImplementedError

    @cached_property
    def costs(self) -> Tensor:
        return torch.tensor([self.model.settings.costs.get(group, 1.0) for group in self.groups])

    def worth(self, view: View, total: Tensor, is_asked: Tensor) -> Tensor:
        """The next question is the one for which this is largest."""
        return (self.information(view, total) / self.costs).masked_fill(is_asked, -torch.inf)

    def next_question(self, view: View, answers: Answers, is_asked: Tensor) -> str | None:
        """For one image. A group counts as asked once any of its concepts was."""
        groups_asked = self._by_group(is_asked.float(), self.group_of_concept) > 0
        worth = self.worth(view, self.start(view) + self.terms(view, answers).sum(1), groups_asked)
        return None if groups_asked.all() else self.groups[int(worth.argmax())]

    def _by_group(self, values: Tensor, group_of_column: Tensor) -> Tensor:
        return values.new_zeros(len(values), len(self.groups)).index_add_(1, group_of_column, values)


class ThroughClasses(Evidence):
    def __init__(self, model: AnswerModel, schema: Schema) -> None:
        super().__init__(schema)
        self.model, self.width = model, len(schema.label.classes)
        self.numbers_per_row = (len(self.groups) + 1) * self.width
        self._by_turn, sizes = self.group_of_concept.argsort(stable=True), self.group_of_concept.bincount()
        self._starts = sizes.cumsum(0) - sizes

    def start(self, view: View) -> Tensor:
        return view.output / self.model.settings.temperature

    def terms(self, view: View, answers: Answers) -> Tensor:
        model, (rows, count) = self.model, answers.codes.shape
        values = (model.first_value + model.values(answers.codes))[:, self._by_turn].flatten()
        offsets, weights = (torch.arange(rows)[:, None] * count + self._starts).flatten(), model.weights(answers)
        own = weights[:, self._by_turn].flatten()
        sums = F.embedding_bag(values, model.log_likelihood, offsets, mode="sum", per_sample_weights=own)
        return sums.view(rows, len(self.groups), self.width)

    def label(self, total: Tensor) -> Tensor:
        return total

    @cached_property
    def parts(self) -> list[list[int]]:
        """The concepts whose answers are enumerated together."""
        parts: list[list[int]] = []
        for _, concepts in groupby(self._by_turn.tolist(), self.group_of_concept.tolist().__getitem__):
            outcomes = MOST_OUTCOMES
            for concept in concepts:
                if (outcomes := outcomes * self.model.sizes[concept]) > MOST_OUTCOMES or not parts:
                    parts.append([])
                    outcomes = self.model.sizes[concept]
                parts[-1].append(concept)
        return parts

    @cached_property
    def _outcomes(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The chance of each outcome in each class, and its group, rate of being answered and entropy by group."""
        model, tables = self.model, []
        for part in self.parts:
            each = (model.log_likelihood[model.spans[concept]].double().exp() for concept in part)
            tables.append(reduce(lambda joint, own: (joint[:, None] * own).flatten(0, 1), each))
        sizes = torch.tensor([len(table) for table in tables])
        groups = self.group_of_concept[[part[0] for part in self.parts]].repeat_interleave(sizes)
        rates = torch.stack([model.answer_rate[part].double().mean() for part in self.parts]).repeat_interleave(sizes)
        chances = torch.cat(tables).T
        return chances, groups, rates, self._by_group(torch.special.entr(chances) * rates, groups)

    def information(self, view: View, total: Tensor) -> Tensor:
        (chances, groups, rates, entropy_by_class), belief = self._outcomes, total.double().softmax(1)
        return self._by_group(torch.special.entr(belief @ chances) * rates, groups) - belief @ entropy_by_class


class ThroughConcepts(Override, Evidence):
    def __init__(self, model: AnswerModel, predictor: Correctable, schema: Schema) -> None:
        super().__init__(predictor, schema)
        self.model, self._each = model, HeadUpdates(predictor, predictor.layout.concept_of_unit)
        self._tried = torch.where(model.layout.is_real, 2, torch.tensor(model.sizes))
        self.numbers_per_row *= -(-len(model.sizes) // len(self.groups))

    def terms(self, view: View, answers: Answers) -> Tensor:
        assert view.state is not None
        return self._terms(self.head, view, answers, self.model.shares(view.state.logits, answers))

    def label(self, total: Tensor) -> Tensor:
        return self.head.label(total) / self.model.settings.temperature

    def information(self, view: View, total: Tensor) -> Tensor:
        """Summed over a group's concepts. For a real label, it is the variance that the answer gives the label."""
        assert view.state is not None
        model, logits = self.model, view.state.logits
        layout, is_real = model.layout, self.predictor.head.label.is_real
        spread = (model.known + model.guess[model.first_value]).sqrt()  # of a real answer, around the prediction
        mean, own, mass = torch.zeros(3, 1, 1, 1, dtype=torch.float64)
        for value in range(int(self._tried.max())):
            codes = torch.where(layout.is_real, logits[:, layout.first_unit] + (2 * value - 1) * spread, value)
            answers = Answers(codes).only(value < self._tried)
            values = model.values(answers.codes)
            chances = model.known * model.belief_in(logits, values) + model.guess[model.first_value + values]
            chances = (chances.where(~layout.is_real, 1) * (value < self._tried)).double()[..., None]
            terms = self._terms(self._each, view, answers, model.shares(logits, answers))
            outputs = self.label(total[:, None] + terms).double()
            given = outputs[..., None] if is_real else outputs.softmax(2)
            mean, mass = mean + chances * given, mass + chances
            own = own + chances * (-given.square() if is_real else torch.special.entr(given))
        told = (-(mean / mass).square() if is_real else torch.special.entr(mean / mass)) - own / mass
        return self._by_group(told.sum(2) * model.answer_rate, self.group_of_concept)


def as_evidence(model: AnswerModel, predictor: Predictor, schema: Schema) -> Evidence:
    if model.settings.route == "classes":
        return ThroughClasses(model, schema)
    assert isinstance(predictor, Correctable)
    return ThroughConcepts(model, predictor, schema)
