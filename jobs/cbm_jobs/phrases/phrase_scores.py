"""From stored embeddings to each phrase's verdict, and to each image's yes or no."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cbm_core.phrases.calibration import agreement, thresholds
from cbm_core.phrases.presence import EVERYDAY
from cbm_core.phrases.screening import Dropped, Scores, learnability, screen
from cbm_core.phrases.vision_language import VisionLanguageModel
from cbm_jobs.phrases.concept_layers import Values
from cbm_jobs.phrases.phrase_files import Phrase
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.samples import Features

IMAGES_AT_ONCE = 2**13  # and the most training images that phrases are judged on: the first, which packing drew
FEWEST_UNANIMOUS = 30  # answers that all agree. The other value is then in under 10% of the images, with 95% confidence


class PhraseScores:
    def __init__(
        self,
        dataset: Dataset,
        model: VisionLanguageModel,
        embeddings: Mapping[str, Features],
        texts: Tensor,
        answers: pd.DataFrame,
    ) -> None:
        """`texts` embeds the phrases, which are the columns of `answers`, then the classes' names, then `EVERYDAY`."""
        self.dataset, self.model, self.embeddings, self.answers = dataset, model, embeddings, answers
        parts = texts.split([answers.shape[1], len(dataset.schema.label.classes), len(EVERYDAY)])
        self.texts = parts[0]
        first, rows = torch.tensor(embeddings["train"][:IMAGES_AT_ONCE]), dataset.samples("train").annotations
        label = torch.from_numpy(rows.label[rows.first_row[: len(first)]]).long() * bool(dataset.schema.label.classes)
        of_phrases, of_classes, of_everyday = (model.scores(first, part) for part in parts)
        self.train = Scores(of_phrases, of_classes, of_everyday, label)
        answered = [self._answered(name) for name in embeddings if name != "test"]  # test chooses nothing
        self.answered, self.said = (torch.cat(each) for each in zip(*answered, strict=True))
        self.thresholds = thresholds(self.train.of_phrases, self.answered, self.said)

    def verdicts(
        self, phrases: Sequence[Phrase], features: Features | None, kept: Collection[int]
    ) -> list[dict[str, Any]]:
        """A row for each phrase. `features` are those of the backbone that is to learn them."""
        scores = self.train.of_phrases
        learnt = None if features is None else learnability(torch.tensor(features[: len(scores)]), scores)
        has_yes, has_no = (self.said > 0.5).any(0), (self.said < 0.5).any(0)
        confirmed = set((has_yes & has_no).nonzero()[:, 0].tolist())
        texts, classes = [phrase.text for phrase in phrases], self.dataset.schema.label.classes
        dropped = screen(texts, classes, self.train, learnt, kept, confirmed)
        shares, rows = (scores > self.thresholds).double().mean(0).tolist(), []
        for n, phrase in enumerate(phrases):
            if shares[n] in (0, 1) and n not in kept:
                dropped.setdefault(n, Dropped("constant", f"every training image gets {'yes' if shares[n] else 'no'}"))
            answers = int((self.said[:, n] - 0.5).abs().gt(0).sum())
            if answers >= FEWEST_UNANIMOUS and n not in confirmed and n not in kept:
                dropped.setdefault(
                    n, Dropped("constant", f"all its {answers:,} answers say {'yes' if has_yes[n] else 'no'}")
                )
            reason, detail = dropped.get(n, (None, None))
            rows.append(
                {
                    "concept": phrase.concept,
                    "phrase": phrase.text,
                    "dropped": reason,
                    "detail": detail,
                    "yes": shares[n],
                }
                | ({} if learnt is None else {"learnability": learnt[n].item()})
                | agreement(self.answered[:, n], self.thresholds[n].item(), self.said[:, n])
            )
        return rows

    def values(self, positions: Sequence[int], name: str) -> Values:
        """Of these phrases, for one part of the data. Where most people gave one answer, it is theirs."""
        features, texts, limits = self.embeddings[name], self.texts[positions], self.thresholds[positions]
        blocks = (torch.tensor(features[at : at + IMAGES_AT_ONCE]) for at in range(0, len(features), IMAGES_AT_ONCE))
        values = torch.cat([self.model.scores(block, texts) > limits for block in blocks]).numpy()
        by_model, (images, said) = np.ones_like(values), self._said_of(name)
        said = said[:, positions]
        by_model[images] = np.isnan(said) | (said == 0.5)
        values[images] = np.where(by_model[images], values[images], said > 0.5)
        return values, by_model

    def _said_of(self, name: str) -> tuple[Any, Any]:
        """The positions of a part's images that have answers, and those answers."""
        part, split = self.dataset.parts()[name]
        rows = self.answers.index.get_indexer(part.image_names(split).to_pylist())
        return np.flatnonzero(rows >= 0), self.answers.to_numpy(np.float32)[rows[rows >= 0]]

    def _answered(self, name: str) -> tuple[Tensor, Tensor]:
        images, said = (each[:IMAGES_AT_ONCE] for each in self._said_of(name))
        return self.model.scores(torch.tensor(self.embeddings[name][images]), self.texts), torch.tensor(said)
