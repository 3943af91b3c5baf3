"""The least and the most noise that fit the answers.

Answers alone cannot tell a person's mistake from the judge's doubt, so they give a range and not a total.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.label_noise.annotations import Answers
from cbm_core.models.solving import minimise

TOLERANCE = 3.0  # nats below the best fit: half of chi-squared's 95% point for two degrees of freedom
STIFFNESS = 0.1  # of the penalty for fitting worse than that
# A weak prior on the parameters, which keeps the solver away from where their gradients vanish.
START, PRIOR_STD = torch.tensor([0.0, -3.0, -4.0, 0.0]), torch.tensor([0.7, 5.0, 5.0, 2.0])
ITERATIONS = 40
TINY = 1e-12


class LeastNoise:
    """Of the crowds that explain the answers about as well as the best one does, that with the fewest mistakes.

    This is a likelihood-ratio limit. A crowd knows, is unsure or guesses, as in `annotator_model.py`. But here the
    judge's sharpness and the flatness of an unsure choice are both free, so no constant sets the result.

    The first answers that it sees fit it.
    """

    def __init__(self) -> None:
        # The log sharpness, the log odds of being unsure and of guessing, and the logit of the flatness.
        self.parameters: Tensor | None = None

    def posterior(self, answers: Answers, group: Tensor | None) -> Tensor:
        """(N, k): the probability that each candidate is true. `group` names each item's patient or other group."""
        crowd = _Crowd(answers)
        if self.parameters is None:
            self.parameters = _least_noisy(crowd, group)
        return crowd.joint(self.parameters).softmax(1)


class _Crowd:
    def __init__(self, answers: Answers) -> None:
        self.answers = answers
        self.is_given = (answers.candidates[answers.item] == answers.value[:, None]).float()
        self.place = self.is_given.argmax(1)
        asked = answers.question[answers.value]
        self.usual = answers.value.bincount()[answers.value] / asked.bincount()[asked]

    def joint(self, parameters: Tensor) -> Tensor:
        """(N, k): the log-probability of each candidate together with its item's answers."""
        answers = self.answers
        knew, unsure, guessed = F.pad(parameters[1:3], (1, 0)).softmax(0)
        plausible = (answers.log_p * parameters[3].sigmoid() + answers.log_count).softmax(1)[answers.item, self.place]
        by_chance = unsure * plausible + guessed * self.usual + TINY
        # An answer is as likely under every candidate but its own, so two logarithms are enough.
        if_false = by_chance.log()
        gain = (knew + by_chance).log() - if_false
        shared = torch.zeros(len(answers.log_p)).index_add(0, answers.item, if_false)
        prior = answers.log_prior(parameters[0]) + shared[:, None]
        return prior.index_put((answers.item, self.place), gain, accumulate=True)

    def wrong(self, joint: Tensor) -> Tensor:
        """Each answer's probability of being wrong."""
        return 1 - joint.softmax(1)[self.answers.item, self.place]


def _least_noisy(crowd: _Crowd, group: Tensor | None) -> Tensor:
    parameters = START.clone().requires_grad_()

    def misfit(joint: Tensor) -> Tensor:
        return ((parameters - START) / PRIOR_STD).square().sum() / 2 - joint.logsumexp(1).double().sum()

    minimise(lambda: misfit(crowd.joint(parameters)), [parameters], ITERATIONS)
    with torch.no_grad():
        best = crowd.joint(parameters)
        lowest, mistakes = misfit(best), crowd.wrong(best).sum().clamp(min=1)
        tolerance = TOLERANCE * (1.0 if group is None else design_effect(best.logsumexp(1), group))

    def objective() -> Tensor:
        joint = crowd.joint(parameters)
        excess = ((misfit(joint) - lowest) / tolerance - 1).clamp(min=0)
        return crowd.wrong(joint).sum() / mistakes + STIFFNESS * (torch.hypot(excess, torch.ones(())) - 1)

    minimise(objective, [parameters], ITERATIONS)
    return parameters.detach()


def design_effect(values: Tensor, group: Tensor) -> float:
    """How many times larger the variance of the values' mean is than if they were independent. At least 1."""
    residuals = (values - values.mean()).double()
    totals = torch.bincount(group.unique(return_inverse=True)[1], residuals)
    ratio = (totals.square().sum() / residuals.square().sum()).item()
    return max(1.0, ratio) if math.isfinite(ratio) else 1.0


def contradictions(by_judge: Tensor, by_others: Tensor, question: Tensor) -> Tensor:
    """For each answer, the share of independent opinions that differ from it. Their mean is the upper limit.

    If the truth is what people most often say of an image, then nothing that has not seen an answer predicts it
    better than the truth does. So any such opinion differs from at least as many answers as are wrong.

    Args:
        by_judge: 1 where the judge alone would give another answer.
        by_others: The share of the item's other people who gave another answer. NaN if there are none.
        question: Each answer's. A question takes the judge or the people, whichever differ less.
    """
    has_others = ~by_others.isnan()
    excess = torch.bincount(question, (by_others - by_judge).nan_to_num().double())
    return torch.where(has_others & (excess[question] <= 0), by_others, by_judge)


def caution(score: Tensor, contradicted: Tensor, has_others: Tensor, has_judge: bool) -> Tensor:
    """For each answer, the factor that takes the model's confidence to the upper limit of the noise.

    It is the share of answers that independent opinions confirm, over the share that the model calls right. Answers
    that are alone on their item have a factor of their own, unless there is no judge to confirm them.
    """

    def factor(rows: Tensor) -> float:
        return min(1.0, ((1 - contradicted[rows]).sum().item() + 1) / ((1 - score[rows]).sum().item() + 1))

    return torch.where(has_others, factor(has_others), factor(~has_others if has_judge else has_others))
