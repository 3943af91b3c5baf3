"""The least and the most label noise that fit the answers.

The answers alone cannot tell an annotator's mistake from the judge's doubt, so they give a range and not a total.
In the shapes, R is the number of answers, N the number of items, and k the number of candidates for an item's value.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.label_noise.annotations import CrowdAnswers
from cbm_core.label_noise.narrow_tables import softmax
from cbm_core.models.solving import minimise

TOLERANCE = 3.0  # in nats below the best fit: half of the 95% point of chi-squared with two degrees of freedom
PENALTY_WEIGHT = 0.1  # for fitting worse than that
# The positions of the four parameters. The two log odds are those of being unsure and of guessing, against knowing.
LOG_SHARPNESS, LOG_ODDS, FLATNESS_LOGIT = 0, slice(1, 3), 3
# A weak normal prior on the parameters keeps the solver away from where their gradients vanish.
PRIOR_MEAN = torch.tensor([0.0, -3.0, -4.0, 0.0])
PRIOR_STD = torch.tensor([0.7, 5.0, 5.0, 2.0])
ITERATIONS = 40
TINY = 1e-12


class LeastNoiseModel:
    """The model with the fewest mistakes, among those that explain the answers within 3 nats of the best one.

    It gives a likelihood-ratio lower bound on the noise. All annotators are pooled, and an answer is known, unsure or
    guessed, as in `AnnotatorMixture`. But here the flatness of an unsure choice is fitted together with the judge's
    sharpness, so no constant of ours sets the result.

    The first call of `posterior` fits the parameters. Later calls, for further blocks of a large data set, keep them.
    """

    def __init__(self) -> None:
        self.parameters: Tensor | None = None

    def posterior(self, answers: CrowdAnswers, group: Tensor | None) -> Tensor:
        """Return the probability (N, k) that each candidate is its item's true value.

        Args:
            answers: The answers, and the judge's prior.
            group: (N,) Each item's patient or other group, if the data has groups.
        """
        likelihood = _PooledLikelihood(answers)
        if self.parameters is None:
            self.parameters = _fit_least_noise(likelihood, group)
        return softmax(likelihood.log_joint(self.parameters))


class _PooledLikelihood:
    """The likelihood of some answers if all annotators were one, as a function of the four parameters."""

    def __init__(self, answers: CrowdAnswers) -> None:
        self.answers = answers
        is_given = answers.candidates[answers.item] == answers.value[:, None]
        self.given_candidate = is_given.float().argmax(1)  # (R,)
        question = answers.question_of_value[answers.value]
        self.base_rate = answers.value.bincount()[answers.value] / question.bincount()[question]  # (R,)

    def log_joint(self, parameters: Tensor) -> Tensor:
        """Return log p(z) + Σ log p(y | z) for each candidate z (N, k). The sum is over the item's answers y."""
        answers = self.answers
        given = answers.item, self.given_candidate
        knew, unsure, guessed = F.pad(parameters[LOG_ODDS], (1, 0)).softmax(0)
        plausibility = softmax(answers.log_p * parameters[FLATNESS_LOGIT].sigmoid() + answers.log_count)[given]
        p_if_wrong = unsure * plausibility + guessed * self.base_rate + TINY
        # p(y | z) is the same for every z except y, so two logarithms for each answer are enough.
        log_p_if_wrong = p_if_wrong.log()
        gain_if_right = (knew + p_if_wrong).log() - log_p_if_wrong
        if_all_wrong = torch.zeros(len(answers.log_p)).index_add(0, answers.item, log_p_if_wrong)
        log_joint = answers.log_prior(parameters[LOG_SHARPNESS]) + if_all_wrong[:, None]
        return log_joint.index_put(given, gain_if_right, accumulate=True)

    def probability_wrong(self, log_joint: Tensor) -> Tensor:
        """Return each answer's posterior probability (R,) of being wrong, from the `log_joint` (N, k)."""
        return 1 - softmax(log_joint)[self.answers.item, self.given_candidate]


def _fit_least_noise(likelihood: _PooledLikelihood, group: Tensor | None) -> Tensor:
    """Find the best fit, and from there the parameters (4,) with the fewest mistakes that fit nearly as well."""
    parameters = PRIOR_MEAN.clone().requires_grad_()

    def negative_log_posterior(log_joint: Tensor) -> Tensor:
        return ((parameters - PRIOR_MEAN) / PRIOR_STD).square().sum() / 2 - log_joint.logsumexp(1).double().sum()

    minimise(lambda: negative_log_posterior(likelihood.log_joint(parameters)), [parameters], ITERATIONS)
    with torch.no_grad():
        best_log_joint = likelihood.log_joint(parameters)
        best_loss = negative_log_posterior(best_log_joint)
        best_mistakes = likelihood.probability_wrong(best_log_joint).sum().clamp(min=1)
        tolerance = TOLERANCE * (1.0 if group is None else design_effect(best_log_joint.logsumexp(1), group))

    def penalised_mistakes() -> Tensor:
        log_joint = likelihood.log_joint(parameters)
        excess = ((negative_log_posterior(log_joint) - best_loss) / tolerance - 1).clamp(min=0)
        mistakes = likelihood.probability_wrong(log_joint).sum() / best_mistakes
        return mistakes + PENALTY_WEIGHT * (torch.hypot(excess, torch.ones(())) - 1)  # a pseudo-Huber penalty

    minimise(penalised_mistakes, [parameters], ITERATIONS)
    return parameters.detach()


def design_effect(values: Tensor, group: Tensor) -> float:
    """Return the factor by which correlation within groups raises the variance of the mean of `values`.

    `group` gives the group of each value. The result is at least 1.
    """
    residuals = (values - values.mean()).double()
    group_totals = torch.bincount(group.unique(return_inverse=True)[1], residuals)
    ratio = (group_totals.square().sum() / residuals.square().sum()).item()
    return max(1.0, ratio) if math.isfinite(ratio) else 1.0


def contradiction_rates(by_judge: Tensor, by_others: Tensor, question: Tensor) -> Tensor:
    """Return, for each answer (R,), the share of independent opinions that differ from it.

    The mean of the result is an upper bound on the noise. Suppose that the truth is what people most often say about
    an image. Then no opinion that has not seen an answer predicts it better than the truth does. So any such opinion
    differs from at least as many answers as are wrong.

    Args:
        by_judge: (R,) 1 where the judge predicts another value, and otherwise 0.
        by_others: (R,) The share of the item's other annotators who gave another value. NaN if there are none.
        question: (R,) Each answer's question. A question uses the judge or the others, whichever contradicts less.
    """
    has_others = ~by_others.isnan()
    excess_of_others = torch.bincount(question, (by_others - by_judge).nan_to_num().double())
    return torch.where(has_others & (excess_of_others[question] <= 0), by_others, by_judge)


def confidence_discount(score: Tensor, contradicted: Tensor, has_others: Tensor, has_judge: bool) -> Tensor:
    """Return, for each answer (R,), the factor that lowers the model's confidence to fit the upper bound on the noise.

    The factor is the number of answers that independent opinions confirm, over the number that the model calls right.
    Answers that are alone on their item get a separate factor, if there is a judge to confirm them.

    Args:
        score: (R,) The model's probability that the answer is wrong.
        contradicted: (R,) The result of `contradiction_rates`.
        has_others: (R,) True where the item has other answers too.
        has_judge: False if the prior is the same for every image.
    """

    def factor(is_counted: Tensor) -> float:
        confirmed = (1 - contradicted[is_counted]).sum().item()
        called_right = (1 - score[is_counted]).sum().item()
        return min(1.0, (confirmed + 1) / (called_right + 1))

    with_others = factor(has_others)
    alone = factor(~has_others) if has_judge else with_others
    return torch.where(has_others, with_others, alone)
