"""Appendices C and E of Collier et al.: what privileged information is worth to a linear model.

y = xᵀw + aᵀv + ε, with a ~ N(μ(x), s(x)² I) and a fixed design X. Risks leave out the noise that no model can avoid.
"""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from cbm_core.schema import Record

Array = NDArray[np.float64]
Row = dict[str, Any]
NUMBERS_AT_ONCE = 2**22
EQUATIONS = {9: "no PI", 10: "PI, mean imputed", 11: "no PI, marginalised", 12: "PI, marginalised"}


class PrivilegedSetting(Record):
    n: PositiveInt = 60
    d: PositiveInt = 4
    m: PositiveInt = 1
    sigma: PositiveFloat = 1
    strengths: tuple[NonNegativeFloat, ...] = Field(default=(0, 0.1, 0.3, 1, 3), min_length=1)  # ‖v‖
    annotator_means: tuple[float, ...] = Field(default=(0, 1, 5), min_length=1)
    trials: int = Field(default=20_000, ge=2)
    seed: NonNegativeInt = 0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.n <= self.d + self.m + 3:
            raise ValueError("n must exceed d + m + 3, for a finite variance")
        return self

    def mixture_variance(self) -> Row:
        """Appendix C: the best Gaussian for annotators N(μ_m, 1) has variance 1 + mean(μ_m²) − μ*²."""
        random, means = np.random.default_rng(self.seed), np.array(self.annotator_means)
        labels = random.normal(random.choice(means, self.trials))
        return {
            **_estimate(np.square(labels - labels.mean()) * self.trials / (self.trials - 1)),
            "closed_form": float(1 + means.var()),
            "as_printed": float(len(means) - means.mean() + np.square(means).mean()),
        }

    def risks(self, strength: float) -> tuple[list[Row], list[Row]]:
        """Equations 9 to 12, and Propositions E.1 and E.2, for one size of v."""
        model = _Model(self, strength)
        chunk = max(1, NUMBERS_AT_ONCE // (self.n * (self.d + self.m)))
        sizes = [min(chunk, self.trials - done) for done in range(0, self.trials, chunk)]
        simulated, terms = (np.hstack([list(draw(size)) for size in sizes]) for draw in (model.losses, model.terms))

        unit = self.sigma**2 / self.n
        exact = [model.bias + unit * self.d + model.spread, model.bias + unit * self.d]
        formulas = [
            exact[0] + np.zeros(self.trials),
            unit * terms[0],
            exact[1] + np.zeros(self.trials),
            unit * terms[1],
        ]
        rows = [
            {"strength": strength, "equation": number, "model": name, **_estimate(losses, formula)}
            for (number, name), losses, formula in zip(EQUATIONS.items(), simulated, formulas, strict=True)
        ]
        propositions = []
        for at, (name, left) in enumerate({"E.1": model.bias + model.spread, "E.2": model.bias}.items()):
            gain = _estimate(simulated[2 * at] - simulated[2 * at + 1], formulas[2 * at] - formulas[2 * at + 1])
            row: Row = {"strength": strength, "proposition": name, **gain, "pi_helps": gain["closed_form"] > 0}
            if self.m == 1:  # as printed, the expectation lacks its factor σ²/n
                row["sufficient"] = bool(left > unit * (2 * terms[2 + at].mean() + self.d))
                row["as_printed"] = bool(left > 2 * terms[2 + at].mean() + unit * self.d)
            propositions.append(row)
        return rows, propositions


def _estimate(draws: Array, formula: Array | None = None) -> dict[str, float]:
    """A formula with an expectation over A is itself estimated, from other draws. The error counts both."""
    variance = draws.var(ddof=1) + (0 if formula is None else formula.var(ddof=1))
    estimate = {"simulated": float(draws.mean()), "standard_error": float(np.sqrt(variance / len(draws)))}
    return estimate if formula is None else {**estimate, "closed_form": float(formula.mean())}


class _Model:
    def __init__(self, setting: PrivilegedSetting, strength: float) -> None:
        self.random, self.sigma = np.random.default_rng(setting.seed), setting.sigma
        self.x = self.random.standard_normal((setting.n, setting.d))
        self.w, self.v = self.random.standard_normal(setting.d), np.full(setting.m, strength / np.sqrt(setting.m))
        self.mu = np.sin(2 * self.x @ self.random.standard_normal((setting.d, setting.m)))
        self.s = 0.5 + np.abs(self.x[:, :1])
        self.onto_x = self.x @ np.linalg.pinv(self.x)
        self.bias = float(np.square((self.mu - self.onto_x @ self.mu) @ self.v).mean())
        self.spread = float((self.onto_x.diagonal() * (strength * self.s[:, 0]) ** 2).mean())

    def losses(self, trials: int) -> Iterator[Array]:
        """Fit by least squares. Errors from two draws of A multiply to the squared error of the mean over A."""
        target = self.x @ self.w + self.mu @ self.v
        noise = self.random.normal(0, self.sigma, (trials, len(self.x)))
        errors = []
        for a in (self._draw(trials), self._draw(trials)):
            y, both = (self.x @ self.w + a @ self.v + noise)[..., None], self._beside_x(a)
            fit = np.linalg.solve(both.mT @ both, both.mT @ y)
            errors.append([p[..., 0] - target for p in (self.onto_x @ y, self._beside_x(self.mu) @ fit, both @ fit)])
        (plain, imputed, with_pi), (other_plain, _, other_with_pi) = errors
        for product in (plain**2, imputed**2, plain * other_plain, with_pi * other_with_pi):
            yield product.mean(1)

    def terms(self, trials: int) -> Iterator[Array]:
        """Draws whose means are E‖K‖², ‖E L‖², and the two expectations of Lemma E.5."""
        a = self._draw(trials)
        (basis, triangle), other_basis = (
            np.linalg.qr(self._beside_x(a)),
            np.linalg.qr(self._beside_x(self._draw(trials)))[0],
        )
        yield _squared_norm(self._beside_x(self.mu) @ np.linalg.inv(triangle))
        yield _squared_norm(basis.mT @ other_basis)  # L projects onto [X, A]
        inside, outside = _squared_norm(self.onto_x @ a), _squared_norm(a - self.onto_x @ a)
        yield (inside + _squared_norm(self.mu)) / outside
        yield (inside + _squared_norm(a)) / outside

    def _draw(self, trials: int) -> Array:
        return self.mu + self.s * self.random.standard_normal((trials, *self.mu.shape))

    def _beside_x(self, a: Array) -> Array:
        return np.concatenate([np.broadcast_to(self.x, (*a.shape[:-1], self.x.shape[1])), a], axis=-1)


def _squared_norm(matrices: Any) -> Array:
    return np.asarray(np.square(matrices).sum((-2, -1)))
