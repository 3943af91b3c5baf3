"""How annotators go wrong, fitted together with each item's true value.

An answer is of one of four kinds. The annotator knew; or was unsure, and took a value that looks plausible; or followed
a confusion matrix of their own (Dawid and Skene 1979); or guessed by habit. Every count leaves out the answer that it
is used for, so no answer vouches for itself.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cbm_core.label_noise.annotations import Answers
from cbm_core.models.solving import minimise

KNEW, UNSURE, CONFUSED, GUESSED = range(4)
ROUNDS, STEPS_PER_ROUND = 20, 3
FEWEST_PRIOR_ROWS = 2  # with fewer, two answers can explain each other
COST_OF_MISTAKES = 5  # nats, if no answer were known. Without evidence for mistakes, we assume none
LEAST_SHARE = 0.003  # of a kind at the start, since EM cannot leave zero
CORRELATIONS = (0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5)
CLEAR_SHARE = 0.05
TINY = 1e-12


class _Cells:
    """Adds up shares over all the other entries that have the same keys."""

    def __init__(self, *keys: Tensor) -> None:
        cell = torch.zeros((), dtype=torch.int64)
        for key in keys:
            cell = cell * (int(key.max()) + 2) + key + 1  # OTHER is −1
        self.cell = cell.unique(return_inverse=True)[1]

    def others(self, share: Tensor) -> Tensor:
        totals = torch.bincount(self.cell.flatten(), share.flatten().double())
        return (totals[self.cell] - share).clamp(min=0).float()


class _Counts(NamedTuple):
    hits: Tensor
    trials: Tensor

    @classmethod
    def of(cls, cells: tuple[_Cells, _Cells], share: Tensor) -> "_Counts":
        return cls(cells[0].others(share), cells[1].others(share))

    def shrunk(self, prior: Tensor, log_rows: Tensor) -> Tensor:
        rows = FEWEST_PRIOR_ROWS + log_rows.clamp(max=12).exp()
        return (self.hits + rows * prior) / (self.trials + rows)


class _Problem:
    """What stays the same from round to round."""

    def __init__(self, answers: Answers) -> None:
        who, given, true = answers.annotator[:, None], answers.value[:, None], answers.candidates[answers.item]
        asked = answers.question[given]
        self.answers, self.is_given, self.plausible = answers, (true == given).float(), answers.plausibility[:, None]
        by_value = _Counts.of((_Cells(given), _Cells(asked)), torch.ones(len(given), 1))
        self.usual = (by_value.hits + 1) / (by_value.trials + answers.question.bincount()[asked])
        self.untrained_matrix = (self.is_given + self.usual) / 2
        self._kinds, self._habits = _Cells(who, torch.arange(4)), (_Cells(who, given), _Cells(who, asked))
        self._matrices = (_Cells(true, given), _Cells(true)), (_Cells(who, true, given), _Cells(who, true))

    def joint(self, log_sharpness: Tensor, parts: list[Tensor]) -> Tensor:
        """(N, k): the log-probability of each candidate together with its item's answers."""
        return self.answers.log_prior(log_sharpness).index_add(0, self.answers.item, _total(parts).log())

    def counts(self, joint: Tensor, parts: list[Tensor]) -> tuple[Tensor, list[_Counts]]:
        """The mean share of each kind; and the kinds, habits, common matrix and own matrix without each answer."""
        weight = joint.softmax(1)[self.answers.item] / _total(parts)
        shares = torch.stack([(weight * part).sum(1) for part in parts], 1)
        hits = self._kinds.others(shares)
        counts = [_Counts(hits, hits.sum(1, keepdim=True)), _Counts.of(self._habits, shares[:, GUESSED, None])]
        return shares.mean(0) + TINY, counts + [_Counts.of(cells, weight * parts[CONFUSED]) for cells in self._matrices]

    def wrong(self, log_sharpness: Tensor, parts: list[Tensor]) -> float:
        posterior = self.joint(log_sharpness, parts).softmax(1)
        return 1 - (posterior[self.answers.item] * self.is_given).sum(1).mean().item()


def _total(parts: list[Tensor]) -> Tensor:
    return parts[KNEW] + parts[CONFUSED] + (parts[UNSURE] + parts[GUESSED] + TINY)


class AnnotatorModel:
    """The first answers that it is fitted to set the few parameters that all annotators share."""

    def __init__(self) -> None:
        self.is_fitted = False
        # The judge's inverse temperature for true values, and the kinds' shares, as if there were one annotator.
        self.crowd_log_sharpness, self.crowd = torch.zeros(()), torch.empty(4)
        self.log_sharpness = torch.zeros(())
        self.effects = torch.empty(0, 4)  # of each circumstance on the kinds' odds
        self.log_rows = torch.full((4,), 2.0)  # what the prior of each count is worth

    def posterior(self, answers: Answers) -> Tensor:
        """(N, k): the probability that each candidate is true."""
        problem = _Problem(answers)
        if not self.is_fitted:
            self._fit_the_crowd(problem)
        start = (self.crowd + 0.2 * (1 - self.crowd[KNEW]) * (torch.arange(4) == CONFUSED)).clamp(min=LEAST_SHARE)
        parts = _as_one(problem, start / start.sum())
        for _ in range(ROUNDS):
            mean, counts = problem.counts(problem.joint(self.log_sharpness.detach(), parts), parts)
            if not self.is_fitted:
                self._fit_the_priors(problem, mean, counts)
            with torch.no_grad():
                parts = self._parts(problem, mean, counts)
        self.is_fitted = True
        log_sharpness, parts = self._with_shared_doubt(problem, parts)
        prior = answers.log_prior(log_sharpness)
        return _allowing_for_shared_mistakes(answers.item, prior, _total(parts).log()).softmax(1)

    def _with_shared_doubt(self, problem: _Problem, parts: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """EM takes the best annotators to be perfect, since no judge can tell their doubts from its own.

        So everyone is moved towards the crowd's doubt, until as many answers are wrong as the crowd as a whole shows.
        """
        own = self.log_sharpness.detach()

        def moved(step: float) -> tuple[Tensor, list[Tensor]]:
            doubt = step * self.crowd[UNSURE]
            mixed = [(1 - doubt) * part for part in parts]
            mixed[UNSURE] = mixed[UNSURE] + doubt * problem.plausible
            return own.lerp(own.maximum(self.crowd_log_sharpness), min(1, 2 * step)), mixed

        found = problem.wrong(own, parts)
        hidden = problem.wrong(self.crowd_log_sharpness, _as_one(problem, self.crowd)) - found
        wanted, low, high = found + hidden * self.crowd[UNSURE].item() / (1 - self.crowd[KNEW].item()), 0.0, 1.0
        for _ in range(10):
            middle = (low + high) / 2
            low, high = (middle, high) if problem.wrong(*moved(middle)) < wanted else (low, middle)
        return moved(low)

    def _parts(self, problem: _Problem, mean: Tensor, counts: list[_Counts]) -> list[Tensor]:
        """For each kind, the probability of it and of the answer, if each candidate is true."""
        kinds, habit, common, own = (
            partial(own.shrunk, log_rows=n) for own, n in zip(counts, self.log_rows, strict=True)
        )
        shares = (kinds(mean).log() + self.effects[problem.answers.circumstances].sum(1)).softmax(1)
        values = problem.is_given, problem.plausible, own(common(problem.untrained_matrix)), habit(problem.usual)
        return [shares[:, kind, None] * value for kind, value in enumerate(values)]

    def _fit_the_priors(self, problem: _Problem, mean: Tensor, counts: list[_Counts]) -> None:
        def objective() -> Tensor:
            penalty = (self.log_rows - 2).square().sum() / 8 + 2 * self.effects.square().sum()
            joint = problem.joint(self.log_sharpness, self._parts(problem, mean, counts))
            return (penalty + self.log_sharpness.square() - joint.logsumexp(1).double().sum()) / len(problem.usual)

        minimise(
            objective,
            [own.requires_grad_() for own in (self.log_sharpness, self.log_rows, self.effects)],
            STEPS_PER_ROUND,
        )
        # Guesses show on clear images too, so the crowd's fit has seen them all. With a sharper judge, the matrices
        # would blame the judge's own confusions on good annotators.
        if self.crowd[GUESSED] > max(self.crowd[UNSURE].item(), CLEAR_SHARE):
            self.log_sharpness.data.clamp_(max=self.crowd_log_sharpness.item())

    def _fit_the_crowd(self, problem: _Problem) -> None:
        """This settles how much noise there is, which EM would approach too slowly."""
        log_sharpness, odds = torch.tensor(0.2, requires_grad=True), torch.tensor([-1.0, -2.0], requires_grad=True)

        def fitted() -> Tensor:
            unsure, guessed = odds.clamp(-12, 12)
            return torch.stack([torch.zeros(()), unsure, torch.tensor(-torch.inf), guessed]).softmax(0)

        def objective() -> Tensor:
            joint = problem.joint(log_sharpness, _as_one(problem, shares := fitted()))
            return COST_OF_MISTAKES * (1 - shares[KNEW]) + log_sharpness.square() - joint.logsumexp(1).double().sum()

        minimise(objective, [log_sharpness, odds], 50)
        self.crowd_log_sharpness, self.crowd = log_sharpness.detach(), fitted().detach()
        self.log_sharpness = self.crowd_log_sharpness.clone()
        self.effects = torch.zeros(problem.answers.circumstance_count, 4)


def _as_one(problem: _Problem, shares: Tensor) -> list[Tensor]:
    values = problem.is_given, problem.plausible, problem.untrained_matrix, problem.usual
    return [share * value for share, value in zip(shares, values, strict=True)]


def _allowing_for_shared_mistakes(item: Tensor, prior: Tensor, log_likelihood: Tensor) -> Tensor:
    """People err together on a hard image, so n answers count as n / (1 + (n − 1) ρ).

    The correlation ρ is the one with which an item's other answers best predict each answer.
    """
    evidence, sizes = torch.zeros_like(prior).index_add_(0, item, log_likelihood), item.bincount()[:, None]

    def fit(correlation: float) -> float:
        others = (evidence[item] - log_likelihood) / (1 + (sizes[item] - 2).clamp(min=0) * correlation)
        return ((prior[item] + others).log_softmax(1) + log_likelihood).logsumexp(1).double().sum().item()

    correlation = max(CORRELATIONS, key=fit) if sizes.max() > 2 else 0
    return prior + evidence / (1 + (sizes - 1) * correlation)
