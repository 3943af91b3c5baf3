"""Decides from stored embeddings which phrases to keep, and gives each image yes or no for them."""

from collections.abc import Collection, Mapping, Sequence
from typing import cast

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from cbm_core.phrases.calibration import agreement_with_answers, fit_thresholds
from cbm_core.phrases.presence import EVERYDAY_PHRASES
from cbm_core.phrases.screening import DropReason, TrainingScores, class_phrase, learnability, screen_phrases
from cbm_core.phrases.vision_language import VisionLanguageModel
from cbm_jobs.phrases.concept_layers import PhraseValues
from cbm_jobs.phrases.inputs import Phrase
from cbm_jobs.phrases.results import PhraseSummary
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.samples import Features

IMAGES_AT_ONCE = 2**13
MOST_IMAGES_TO_JUDGE = 2**13  # phrases are judged on the first 8,192 images, which packing has put in a random order
FEWEST_UNANIMOUS = 30  # if so many answers all agree, the other value is in under 10% of the images, 95% surely


def texts_to_embed(phrases: Sequence[Phrase], dataset: Dataset) -> list[str]:
    """Return all texts that `PhraseLabeller` needs: the `phrases`, the classes of `dataset`, and the everyday ones."""
    return [*(phrase.text for phrase in phrases), *map(class_phrase, dataset.schema.label.classes), *EVERYDAY_PHRASES]


class PhraseLabeller:
    """Scores a data set's images against phrases, with a threshold for yes that is fitted for each phrase.

    Args:
        dataset: The data set.
        model: The vision-language model.
        image_embeddings: Its image encoder's output for each part of the data, by the part's name.
        text_embeddings: Its embeddings of `texts_to_embed`.
        answers: The result of `read_known_answers`, which has a column for each phrase.
    """

    def __init__(
        self,
        dataset: Dataset,
        model: VisionLanguageModel,
        image_embeddings: Mapping[str, Features],
        text_embeddings: Tensor,
        answers: pd.DataFrame,
    ) -> None:
        self._dataset = dataset
        self._model = model
        self._image_embeddings = image_embeddings
        self._answers = answers
        classes = dataset.schema.label.classes
        text_groups = text_embeddings.split([answers.shape[1], len(classes), len(EVERYDAY_PHRASES)])
        self._phrase_embeddings = text_groups[0]

        train = torch.tensor(image_embeddings["train"][:MOST_IMAGES_TO_JUDGE])
        rows = dataset.samples("train").annotations
        label = torch.from_numpy(rows.label[rows.first_row[: len(train)]]).long()
        of_phrases, of_classes, of_everyday = (model.scores(train, texts) for texts in text_groups)
        self._train = TrainingScores(of_phrases, of_classes, of_everyday, label if classes else torch.zeros_like(label))

        answered = [self._score_answered_images(part) for part in image_embeddings if part != "test"]
        self._answered_scores = torch.cat([scores for scores, _ in answered])  # (answered images, phrases)
        self._peoples_answers = torch.cat([shares for _, shares in answered])  # their shares of yes
        self._thresholds = fit_thresholds(of_phrases, self._answered_scores, self._peoples_answers)

    def summarise(
        self, phrases: Sequence[Phrase], features: Features | None, protected: Collection[int]
    ) -> list[PhraseSummary]:
        """Decide which phrases to drop, and return a summary of each phrase. Answers about test images are not used.

        Args:
            phrases: The phrases, in the order of their embeddings.
            features: The train split's features by the backbone that is to learn the phrases, or None.
            protected: The positions of the phrases that are never dropped.
        """
        scores = self._train.of_phrases
        learnabilities = None if features is None else learnability(torch.tensor(features[: len(scores)]), scores)
        yes_answers = (self._peoples_answers > 0.5).sum(0).tolist()
        no_answers = (self._peoples_answers < 0.5).sum(0).tolist()
        confirmed = {position for position in range(len(phrases)) if yes_answers[position] and no_answers[position]}
        texts = [phrase.text for phrase in phrases]
        classes = self._dataset.schema.label.classes
        dropped = screen_phrases(texts, classes, self._train, learnabilities, protected, confirmed)
        yes_shares = (scores > self._thresholds).double().mean(0).tolist()

        summaries = []
        for position, phrase in enumerate(phrases):
            drop = dropped.get(position)
            if drop is None and position not in protected:
                drop = _reason_if_constant(yes_shares[position], yes_answers[position], no_answers[position])
            summary = {
                "concept": phrase.concept,
                "phrase": phrase.text,
                "dropped": drop.reason if drop else None,
                "detail": drop.detail if drop else None,
                "yes": yes_shares[position],
            }
            if learnabilities is not None:
                summary["learnability"] = learnabilities[position].item()
            summary |= agreement_with_answers(
                self._answered_scores[:, position],
                self._thresholds[position].item(),
                self._peoples_answers[:, position],
            )
            summaries.append(cast(PhraseSummary, summary))
        return summaries

    def label_images(self, positions: Sequence[int], part: str) -> PhraseValues:
        """Answer the phrases at `positions` for each image of `part`. People's majority overrules the model."""
        images = self._image_embeddings[part]
        texts = self._phrase_embeddings[positions]
        thresholds = self._thresholds[positions]
        blocks = (images[start : start + IMAGES_AT_ONCE] for start in range(0, len(images), IMAGES_AT_ONCE))
        is_yes = torch.cat([self._model.scores(torch.tensor(block), texts) > thresholds for block in blocks]).numpy()
        answered, yes_shares = self._answers_in(part)
        yes_shares = yes_shares[:, positions]
        is_from_model = np.ones_like(is_yes)
        is_from_model[answered] = np.isnan(yes_shares) | (yes_shares == 0.5)
        is_yes[answered] = np.where(is_from_model[answered], is_yes[answered], yes_shares > 0.5)
        return PhraseValues(is_yes, is_from_model)

    def _answers_in(self, part: str) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Return the positions of the images of `part` that have answers, and their shares of yes (images, phrases)."""
        dataset, split = self._dataset.parts()[part]
        rows = self._answers.index.get_indexer(dataset.image_names(split).to_pylist())
        return np.flatnonzero(rows >= 0), self._answers.to_numpy(np.float32)[rows[rows >= 0]]

    def _score_answered_images(self, part: str) -> tuple[Tensor, Tensor]:
        """Return the model's scores and people's shares of yes, for the images of `part` that have answers."""
        answered, yes_shares = self._answers_in(part)
        images = torch.tensor(self._image_embeddings[part][answered[:MOST_IMAGES_TO_JUDGE]])
        return self._model.scores(images, self._phrase_embeddings), torch.tensor(yes_shares[:MOST_IMAGES_TO_JUDGE])


def _reason_if_constant(yes_share: float, yes_answers: int, no_answers: int) -> DropReason | None:
    """Return a reason to drop a phrase if all training images get one value, or if 30 or more answers all agree."""
    if yes_share in (0, 1):
        return DropReason("constant", f"every training image gets {'yes' if yes_share else 'no'}")
    answers = yes_answers + no_answers
    if answers >= FEWEST_UNANIMOUS and not (yes_answers and no_answers):
        return DropReason("constant", f"all its {answers:,} answers say {'yes' if yes_answers else 'no'}")
    return None
