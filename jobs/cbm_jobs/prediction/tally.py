"""Counts the results of `predict`, and says at the end what the user should know about them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from cbm_core.events import Emit, Notice


@dataclass
class Tally:
    """How many results of each kind there are. Tallies add up with `+`."""

    results: int = 0
    unfamiliar: int = 0
    labelled: int = 0  # with a promise, the results for which the model does not abstain
    right: int = 0  # of those
    unreadable: list[str] = field(default_factory=list)  # for each image that cannot be read, its name and the reason

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    def count(self, results: Iterable[Mapping[str, Any]]) -> None:
        """Add the `results`, which may also be rows of a table."""
        for result in results:
            self.results += 1
            self.unfamiliar += result.get("unfamiliar", False)
            if not result.get("abstains", True):
                self.labelled += 1
                self.right += result["label"] == result.get("truth")

    def summarise_doubts(self, has_promise: bool, has_truth: bool, emit: Emit) -> None:
        """Say for how many of several results the model abstains, and how many are unfamiliar."""
        if self.results < 2:
            return
        if has_promise:
            text = f"Here it gives a label for {self.labelled:,} of {self.results:,}"
            if self.labelled and has_truth:
                text += f", and {self.right:,} of those are right ({self.right / self.labelled:.1%})"
            emit(Notice(f"{text}."))
        if self.unfamiliar:
            share = f"{self.unfamiliar:,} of {self.results:,}"
            emit(Notice(f"{share} images are unlike the training images, and are marked unfamiliar."))
