"""Replays how a model would question people about held-out images, so that it can promise an accuracy with answers."""

import torch
from torch import Tensor

from cbm_core.answers.answer_model import ConceptAnswers, PriorPrediction
from cbm_core.answers.evidence import Evidence
from cbm_core.confidence.promise import TrackRecord, record_of

MOST_QUESTIONS = 32


@torch.no_grad()
def replay_questions(evidence: Evidence, prior: PriorPrediction, answers: ConceptAnswers, label: Tensor) -> TrackRecord:
    """Ask the most informative question again and again, and record the prediction after each.

    Args:
        evidence: Weighs the answers, and chooses the questions. It must not have been fitted on these answers.
        prior: What the model predicts from the images alone.
        answers: What one person said about each image.
        label: (images,) the true classes.
    """
    rows = torch.arange(len(label))
    total = evidence.initial_sum(prior)
    terms = evidence.terms(prior, answers)
    is_asked = torch.zeros(len(label), len(evidence.groups), dtype=torch.bool)
    logits = [evidence.label_from_sum(total)]
    for _ in range(min(MOST_QUESTIONS, len(evidence.groups))):
        group = evidence.question_values(prior, total, is_asked).argmax(1)
        is_asked[rows, group] = True
        total = total + terms[rows, group]
        logits.append(evidence.label_from_sum(total))
    return record_of(torch.stack(logits, 1), label)
