"""Appendix C of Koh et al.: the risks of an independent bottleneck and of a standard model, both linear.

X ~ N(0, σ_X² I_d), C = XB + ε₁ and Y = Cb + ε₂, with BᵀB = I_k and ‖b‖ = 1.
"""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from cbm_core.schema import Record

Array = NDArray[np.float64]
NUMBERS_PER_CHUNK = 2**22  # limits the memory that a simulation takes


class LinearSetting(Record):
    """The parameters of the simulation, named as in the paper."""

    d: PositiveInt = 20  # the number of inputs
    k: PositiveInt = 8  # the number of concepts
    sigma_x: PositiveFloat = 1  # the standard deviation of each input
    sigma_c: PositiveFloat = 1  # of the concepts' noise ε₁
    sigma_y: PositiveFloat = 2  # of the label's noise ε₂
    # Pairs (n1, n2): the numbers of training points for x→c and for c→y.
    sizes: tuple[tuple[int, int], ...] = ((30, 14), (30, 30), (50, 50), (100, 100), (300, 300), (1000, 1000))
    trials: int = Field(default=20_000, ge=2)  # how often each model is fitted
    seed: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.k > self.d:
            raise ValueError("k may not exceed d")
        if not self.sizes or any(n1 <= self.d + 3 or n2 <= self.k + 3 for n1, n2 in self.sizes):
            raise ValueError("sizes must be pairs [n1, n2] with n1 > d + 3 and n2 > k + 3, for a finite variance")
        return self

    @property
    def best_risk(self) -> float:
        """The risk of the best possible predictor."""
        return self.sigma_c**2 + self.sigma_y**2

    def independent_risk(self, n1: int, n2: int, as_printed: bool = False) -> float:
        """Return the risk of the independent bottleneck, by Lemma 1.

        Args:
            n1: The number of training points for x→c.
            n2: The number of training points for c→y.
            as_printed: Follow the paper's text, whose last term lacks the factor k.
        """
        from_concepts = self.sigma_c**2 * self.d / (n1 - self.d - 1)
        from_head = self.sigma_y**2 / (self.sigma_x**2 + self.sigma_c**2) / (n2 - self.k - 1)
        from_both = from_concepts * from_head * (1 if as_printed else self.k)
        return self.best_risk + from_concepts + self.sigma_x**2 * self.k * from_head + from_both

    def standard_risk(self, n: int) -> float:
        """Return the risk of the standard model with `n` training points, by Lemma 2."""
        return self.best_risk * (1 + self.d / (n - self.d - 1))

    def ratio_bound(self) -> float:
        """Return the bound of Proposition 1 on the ratio of the two models' excess risks, as n1 = n2 grows."""
        return (self.k / self.d * self.sigma_y**2 + self.sigma_c**2) / self.best_risk

    def simulate(self, n1: int, n2: int) -> list[dict[str, Any]]:
        """Fit both models on fresh data many times, and return a row for each with its simulated and its exact risk.

        The bottleneck fits x→c on `n1` points and c→y on `n2`. The standard model fits x→y on `n1` points.
        """
        random = np.random.default_rng([self.seed, n1, n2])
        chunk = max(1, NUMBERS_PER_CHUNK // (max(n1, n2) * self.d))
        parts = [
            self._simulate_risks(random, min(chunk, self.trials - done), n1, n2)
            for done in range(0, self.trials, chunk)
        ]
        closed_forms = {
            "independent": (self.independent_risk(n1, n2), self.independent_risk(n1, n2, as_printed=True)),
            "standard": (self.standard_risk(n1), self.standard_risk(n1)),
        }
        return [
            {
                "model": model,
                "n1": n1,
                "n2": n2,
                "simulated": float(risks.mean()),
                "standard_error": float(risks.std(ddof=1) / np.sqrt(self.trials)),
                "closed_form": closed_form,
                "as_printed": printed,
            }
            for (model, (closed_form, printed)), risks in zip(closed_forms.items(), np.hstack(parts), strict=True)
        ]

    def _simulate_risks(self, random: np.random.Generator, trials: int, n1: int, n2: int) -> Array:
        """Return the risks of the fitted bottleneck and standard model, of shape (2, trials)."""
        to_concepts = np.linalg.qr(random.standard_normal((self.d, self.k)))[0]
        to_label = np.linalg.qr(random.standard_normal((self.k, 1)))[0]

        def draw(n: int) -> tuple[Array, Array, Array]:
            """Return inputs (trials, n, d), concepts (trials, n, k) and labels (trials, n, 1)."""
            x = random.normal(0, self.sigma_x, (trials, n, self.d))
            c = x @ to_concepts + random.normal(0, self.sigma_c, (trials, n, self.k))
            return x, c, c @ to_label + random.normal(0, self.sigma_y, (trials, n, 1))

        x, c, y = draw(n1)
        _, other_c, other_y = draw(n2)
        fits = np.stack([_least_squares(x, c) @ _least_squares(other_c, other_y), _least_squares(x, y)])
        risks: Array = self.best_risk + self.sigma_x**2 * np.square(fits - to_concepts @ to_label).sum((2, 3))
        return risks


def _least_squares(inputs: Array, targets: Array) -> Array:
    """Return the weights (trials, p, q) that best map inputs (trials, n, p) to targets (trials, n, q)."""
    return np.linalg.solve(inputs.mT @ inputs, inputs.mT @ targets).astype(np.float64)
