"""A model of how annotators make mistakes, fitted by expectation-maximisation (EM). It extends Dawid and Skene (1979).

An item's true value z has the judge's distribution as its prior. An answer y is a mixture of four kinds:

    p(y | z) = π_knew     · [y = z]              the annotator knew the value
             + π_unsure   · plausibility(y)      was unsure, and took a value that the judge finds plausible
             + π_confused · confusion(z, y)      followed their personal confusion matrix
             + π_guessed  · habit(y)             guessed, by their personal habit

With ordered grades, an unsure annotator gives a neighbour of z instead, and confusion starts from that too.

The mixture weights π depend on the annotator, and on the circumstances of the answer, such as the time taken. Each
personal estimate is shrunk towards the crowd's. It also leaves out the answer that it is used for, so that no answer
is evidence for itself.

In the shapes, R is the number of answers, N the number of items, and k the number of candidates for z.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cbm_core.label_noise.annotations import OTHER, CrowdAnswers
from cbm_core.label_noise.narrow_tables import log_softmax, softmax
from cbm_core.models.solving import minimise

KNEW, UNSURE, CONFUSED, GUESSED = range(4)
EM_ROUNDS = 20
# In a later block, EM starts from the weights that the annotators had in the first, and so needs fewer rounds. That is
# only done if this share of the block's answers is from people who gave at least so many answers in the first.
LATER_EM_ROUNDS = 4
KNOWN_SHARE = 0.99
ANSWERS_TO_BE_KNOWN = 500
SOLVER_STEPS_PER_ROUND = 3
FEWEST_PSEUDO_COUNTS = 2  # with fewer, two answers can explain each other
COST_OF_MISTAKES = 5  # in nats, if nobody ever knew. This prior means: without evidence of mistakes, assume none
LEAST_INITIAL_WEIGHT = 0.003  # EM cannot move a mixture weight away from zero
CLEAR_GUESSING_WEIGHT = 0.05  # above this π_guessed, the crowd clearly guesses
CORRELATIONS = (0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5)  # those that are tried, between the answers about one item
FURTHER_STEP = 0.2  # missing a grade by one more step is this many times as likely. Chosen on simulated annotators
TINY = 1e-12

# The four terms of p(y | z), indexed by kind. Each is (R, k), or (R, 1) if it does not depend on z.
MixtureTerms = list[Tensor]


class _Grouping:
    """Groups the entries of a tensor by some keys, which are broadcast against each other."""

    def __init__(self, *keys: Tensor) -> None:
        combined = torch.zeros((), dtype=torch.int64)
        for key in keys:
            combined = combined * (int(key.max()) + 2) + key + 1  # a key can be −1, for the candidate OTHER
        is_dense = int(combined.max()) < combined.numel()  # then the slow numbering of the groups saves nothing
        self.group = combined if is_dense else combined.unique(return_inverse=True)[1]

    def leave_one_out_sum(self, weights: Tensor) -> Tensor:
        """Return, for each entry of `weights`, the sum of all the other entries in its group."""
        totals = torch.bincount(self.group.flatten(), weights.flatten().double())
        return (totals.index_select(0, self.group.flatten()).view(self.group.shape) - weights).clamp_(min=0).float()


class _Frequency(NamedTuple):
    """The soft counts from which a probability is estimated."""

    hits: Tensor
    trials: Tensor

    def shrunk_towards(self, prior: Tensor, log_pseudo_counts: Tensor) -> Tensor:
        """Return the posterior mean of the probability, under a Dirichlet prior whose mean is `prior`."""
        pseudo_counts = FEWEST_PSEUDO_COUNTS + log_pseudo_counts.clamp(max=12).exp()
        return (self.hits + pseudo_counts * prior) / (self.trials + pseudo_counts)


class _FrequencyCounter:
    """Counts how often an `outcome` occurs under the same `conditions`, leaving out one answer at a time."""

    def __init__(self, outcome: Tensor, conditions: tuple[Tensor, ...]) -> None:
        self._hits = _Grouping(*conditions, outcome)
        self._trials = _Grouping(*conditions)

    def count(self, weights: Tensor) -> _Frequency:
        """Return the leave-one-out counts, in which each entry counts with its weight."""
        return _Frequency(self._hits.leave_one_out_sum(weights), self._trials.leave_one_out_sum(weights))


class _ExpectedCounts(NamedTuple):
    """The result of an E step. Each frequency is counted without the answer that it belongs to."""

    mean_weights: Tensor  # (4,) the share of each kind among all answers
    kinds: _Frequency  # (R, 4) of each kind, for this annotator
    habit: _Frequency  # (R, 1) of this value, among this annotator's guesses
    crowd_confusion: _Frequency  # (R, k) of this value given z, among everyone's confused answers
    personal_confusion: _Frequency  # (R, k) the same, among this annotator's


class _Observations:
    """The answers, with all that stays the same from one round of EM to the next."""

    def __init__(self, answers: CrowdAnswers) -> None:
        annotator = answers.annotator[:, None]  # (R, 1)
        y = answers.value[:, None]  # (R, 1)
        z = answers.candidates[answers.item]  # (R, k)
        question = answers.question_of_value[y]  # (R, 1)
        value_counts = _FrequencyCounter(y, (question,)).count(torch.ones(len(y), 1))

        self.answers = answers
        self.is_given = (z == y).float()
        self.plausibility = answers.plausibility[:, None]
        if answers.are_grades:
            self.plausibility = _nearness(len(answers.question_of_value))[y, z].where(z != OTHER, 0)
        self.base_rate = (value_counts.hits + 1) / (
            value_counts.trials + answers.question_of_value.bincount()[question]
        )
        self.prior_confusion = (self.is_given + (self.plausibility if answers.are_grades else self.base_rate)) / 2
        self._kinds = _Grouping(annotator, torch.arange(4))
        self._habit = _FrequencyCounter(y, (annotator, question))
        self._crowd_confusion = _FrequencyCounter(y, (z,))
        self._personal_confusion = _FrequencyCounter(y, (annotator, z))

    def pooled_terms(self, weights: Tensor) -> MixtureTerms:
        """Return the terms of p(y | z) if all annotators were one, with the mixture `weights` (4,) or (4, R, 1)."""
        components = self.is_given, self.plausibility, self.prior_confusion, self.base_rate
        return [weight * component for weight, component in zip(weights, components, strict=True)]

    def log_joint(self, log_sharpness: Tensor, terms: MixtureTerms) -> Tensor:
        """Return log p(z) + Σ log p(y | z) for each candidate z (N, k). The sum is over the item's answers."""
        return self.answers.log_prior(log_sharpness).index_add(0, self.answers.item, _likelihood(terms).log())

    def e_step(self, log_sharpness: Tensor, terms: MixtureTerms) -> _ExpectedCounts:
        """Return the counts that are expected under the posterior of each item's z and of each answer's kind."""
        posterior = softmax(self.log_joint(log_sharpness, terms))
        # Multiplied by a kind's term, this is the posterior of z together with that kind.
        normaliser = posterior[self.answers.item] / _likelihood(terms)
        responsibilities = torch.stack([(normaliser * term).sum(1) for term in terms], 1)  # (R, 4)
        confused = normaliser * terms[CONFUSED]
        kind_counts = self._kinds.leave_one_out_sum(responsibilities)
        return _ExpectedCounts(
            mean_weights=responsibilities.mean(0) + TINY,
            kinds=_Frequency(kind_counts, kind_counts.sum(1, keepdim=True)),
            habit=self._habit.count(responsibilities[:, GUESSED, None]),
            crowd_confusion=self._crowd_confusion.count(confused),
            personal_confusion=self._personal_confusion.count(confused),
        )

    def noise_rate(self, log_sharpness: Tensor, terms: MixtureTerms) -> float:
        """Return the share of the answers that are wrong, as expected under the posterior."""
        posterior = softmax(self.log_joint(log_sharpness, terms))
        return 1 - (posterior[self.answers.item] * self.is_given).sum(1).mean().item()


def _nearness(count: int) -> Tensor:
    """Return p(y | z) as (y, z), for an annotator who misses the true one of `count` grades by a little."""
    steps = (torch.arange(count)[:, None] - torch.arange(count)).abs()
    weights = FURTHER_STEP**steps * (steps > 0)
    return weights / weights.sum(0).clamp(min=TINY)


def _likelihood(terms: MixtureTerms) -> Tensor:
    """Return p(y | z) for each answer and candidate (R, k), which is the sum of the four terms."""
    return terms[KNEW] + terms[CONFUSED] + (terms[UNSURE] + terms[GUESSED] + TINY)


class AnnotatorMixture:
    """The model in this module's docstring.

    The first call of `posterior` fits the few parameters that all annotators share. Later calls, for further blocks of
    a large data set, keep them. "Sharpness" is the inverse temperature with which the judge predicts true values.
    """

    def __init__(self) -> None:
        self.is_fitted = False
        self.inverse_temperature = torch.ones(())  # calibrates the judge. The caller sets it before the first call
        # The pooled model, in which all annotators are one.
        self.pooled_log_sharpness = torch.zeros(())
        self.pooled_weights = torch.empty(4)
        # The full model.
        self.log_sharpness = torch.zeros(())
        self.circumstance_effects = torch.empty(0, 4)  # (circumstances, 4) added to log π
        self.log_pseudo_counts = torch.full((4,), 2.0)  # for the four frequencies of `_ExpectedCounts`, in order
        # What the first call has found about each annotator.
        self.answer_counts = torch.empty(0)
        self.annotator_weights = torch.empty(0, 4)
        self.doubt_step = 0.0  # how far `_add_hidden_doubt` went for them

    def posterior(self, answers: CrowdAnswers) -> Tensor:
        """Run EM on `answers`, and return the probability (N, k) that each candidate is its item's true value."""
        observed = _Observations(answers)
        if not self.is_fitted:
            self._fit_pooled_model(observed)
        known_weights = self._known_weights(answers.annotator) if self.is_fitted else None
        terms = observed.pooled_terms(self._initial_weights() if known_weights is None else known_weights.T[..., None])
        for _ in range(EM_ROUNDS if known_weights is None else LATER_EM_ROUNDS):
            counts = observed.e_step(self.log_sharpness.detach(), terms)
            if not self.is_fitted:
                self._fit_shared_parameters(observed, counts)
            with torch.no_grad():
                terms = self._m_step(observed, counts)
        if not self.is_fitted:
            self.answer_counts = answers.annotator.bincount()
            weights = counts.kinds.shrunk_towards(counts.mean_weights, self.log_pseudo_counts[0]).detach()
            totals = torch.zeros(len(self.answer_counts), 4).index_add_(0, answers.annotator, weights)
            self.annotator_weights = totals / self.answer_counts[:, None]
        log_sharpness, terms = self._add_hidden_doubt(observed, terms, as_before=known_weights is not None)
        self.is_fitted = True
        log_prior = answers.log_prior(log_sharpness)
        return softmax(_log_joint_of_correlated_answers(answers.item, log_prior, _likelihood(terms).log()))

    def _known_weights(self, annotator: Tensor) -> Tensor | None:
        """Return the mixture weights (R, 4) that each answer's `annotator` had, or None if too many of them are new."""
        place = annotator.clamp(max=len(self.answer_counts) - 1)
        is_known = (place == annotator) & (self.answer_counts[place] >= ANSWERS_TO_BE_KNOWN)
        if is_known.float().mean() < KNOWN_SHARE:
            return None
        return self.annotator_weights[place].where(is_known[:, None], self._initial_weights())

    def _fit_pooled_model(self, observed: _Observations) -> None:
        """Fit the sharpness and the mixture weights as if all annotators were one, who is never confused.

        This settles how much noise there is, which EM alone would approach too slowly.
        """
        log_sharpness = torch.tensor(0.2, requires_grad=True)
        log_odds = torch.tensor([-1.0, -2.0], requires_grad=True)  # of being unsure and of guessing, against knowing

        def mixture_weights() -> Tensor:
            unsure, guessed = log_odds.clamp(-12, 12)
            return torch.stack([torch.zeros(()), unsure, torch.tensor(-torch.inf), guessed]).softmax(0)

        def negative_log_posterior() -> Tensor:
            weights = mixture_weights()
            log_joint = observed.log_joint(log_sharpness, observed.pooled_terms(weights))
            penalty = COST_OF_MISTAKES * (1 - weights[KNEW]) + log_sharpness.square()
            return penalty - log_joint.logsumexp(1).double().sum()

        minimise(negative_log_posterior, [log_sharpness, log_odds], 50)
        self.pooled_log_sharpness = log_sharpness.detach()
        self.pooled_weights = mixture_weights().detach()
        self.log_sharpness = self.pooled_log_sharpness.clone()
        self.circumstance_effects = torch.zeros(observed.answers.circumstance_count, 4)

    def _initial_weights(self) -> Tensor:
        """Return the mixture weights (4,) that EM starts from: the pooled model's, plus some confusion."""
        weights = self.pooled_weights.clone()
        weights[CONFUSED] += 0.2 * (1 - weights[KNEW])
        weights = weights.clamp(min=LEAST_INITIAL_WEIGHT)
        return weights / weights.sum()

    def _m_step(self, observed: _Observations, counts: _ExpectedCounts) -> MixtureTerms:
        """Estimate each annotator's weights, confusion matrix and habit from `counts`. Return the terms of p(y | z)."""
        for_kinds, for_habit, for_crowd, for_person = self.log_pseudo_counts
        log_weights = counts.kinds.shrunk_towards(counts.mean_weights, for_kinds).log()
        weights = softmax(log_weights + self.circumstance_effects[observed.answers.circumstances].sum(1))  # (R, 4)
        crowd_confusion = counts.crowd_confusion.shrunk_towards(observed.prior_confusion, for_crowd)
        confusion = counts.personal_confusion.shrunk_towards(crowd_confusion, for_person)
        habit = counts.habit.shrunk_towards(observed.base_rate, for_habit)
        components = observed.is_given, observed.plausibility, confusion, habit
        return [weights[:, kind, None] * component for kind, component in enumerate(components)]

    def _fit_shared_parameters(self, observed: _Observations, counts: _ExpectedCounts) -> None:
        """Take a few solver steps on the sharpness, the pseudo-counts and the circumstances' effects."""

        def negative_log_posterior() -> Tensor:
            penalty = (self.log_pseudo_counts - 2).square().sum() / 8 + 2 * self.circumstance_effects.square().sum()
            log_joint = observed.log_joint(self.log_sharpness, self._m_step(observed, counts))
            total = penalty + self.log_sharpness.square() - log_joint.logsumexp(1).double().sum()
            return total / len(observed.answers.item)

        parameters = self.log_sharpness, self.log_pseudo_counts, self.circumstance_effects
        minimise(
            negative_log_posterior, [parameter.requires_grad_() for parameter in parameters], SOLVER_STEPS_PER_ROUND
        )
        # Guesses also show on easy images, so where most mistakes are guesses, the pooled model has found them all.
        # With a sharper judge than that model's, the matrices would blame the judge's confusions on good annotators.
        if self.pooled_weights[GUESSED] > max(self.pooled_weights[UNSURE].item(), CLEAR_GUESSING_WEIGHT):
            self.log_sharpness.data.clamp_(max=self.pooled_log_sharpness.item())

    def _add_hidden_doubt(
        self, observed: _Observations, terms: MixtureTerms, as_before: bool
    ) -> tuple[Tensor, MixtureTerms]:
        """Make every annotator somewhat more unsure, until the noise that EM has missed is restored.

        EM takes the best annotators to be perfect, because their doubt looks just like the judge's. The pooled model
        finds more noise. Of the difference, the share that it puts down to being unsure is added back.
        With `as_before`, as much is added as in the first call.

        Returns:
            The log sharpness and the terms of p(y | z), both moved towards the pooled model's.
        """
        log_sharpness = self.log_sharpness.detach()
        sharper = log_sharpness.maximum(self.pooled_log_sharpness)
        pooled = self.pooled_weights

        def moved_by(step: float) -> tuple[Tensor, MixtureTerms]:
            doubt = step * pooled[UNSURE]
            mixed = [(1 - doubt) * term for term in terms]
            mixed[UNSURE] = mixed[UNSURE] + doubt * observed.plausibility
            return log_sharpness.lerp(sharper, min(1, 2 * step)), mixed

        if as_before:
            return moved_by(self.doubt_step)
        found = observed.noise_rate(log_sharpness, terms)
        missed = observed.noise_rate(self.pooled_log_sharpness, observed.pooled_terms(pooled)) - found
        target = found + missed * pooled[UNSURE].item() / (1 - pooled[KNEW].item())
        low, high = 0.0, 1.0
        for _ in range(10):  # bisection
            middle = (low + high) / 2
            if observed.noise_rate(*moved_by(middle)) < target:
                low = middle
            else:
                high = middle
        if not self.is_fitted:
            self.doubt_step = low
        return moved_by(low)


def _log_joint_of_correlated_answers(item: Tensor, log_prior: Tensor, log_likelihood: Tensor) -> Tensor:
    """Return the log joint (N, k), in which an item's n answers count as n / (1 + (n − 1) ρ) independent ones.

    People make the same mistakes on a hard image. The correlation ρ is the one with which each answer is best
    predicted by the other answers about its item.

    Args:
        item: (R,) The item of each answer.
        log_prior: (N, k) log p(z).
        log_likelihood: (R, k) log p(y | z).
    """
    evidence = torch.zeros_like(log_prior).index_add_(0, item, log_likelihood)
    n = item.bincount()[:, None]

    def leave_one_out_log_likelihood(correlation: float) -> float:
        of_others = (evidence[item] - log_likelihood) / (1 + (n[item] - 2).clamp(min=0) * correlation)
        return (log_softmax(log_prior[item] + of_others) + log_likelihood).logsumexp(1).double().sum().item()

    correlation = max(CORRELATIONS, key=leave_one_out_log_likelihood) if n.max() > 2 else 0
    return log_prior + evidence / (1 + (n - 1) * correlation)
