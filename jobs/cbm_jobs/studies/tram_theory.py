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
NUMBERS_PER_CHUNK = 2**22  # limits the memory that a simulation takes
EQUATIONS = {9: "no PI", 10: "PI, mean imputed", 11: "no PI, marginalised", 12: "PI, marginalised"}


class PrivilegedSetting(Record):
    """The parameters of the simulation, named as in the paper."""

    n: PositiveInt = 60  # the number of training points
    d: PositiveInt = 4  # the number of inputs
    m: PositiveInt = 1  # the number of privileged features
    sigma: PositiveFloat = 1  # the standard deviation of ε
    strengths: tuple[NonNegativeFloat, ...] = Field(default=(0, 0.1, 0.3, 1, 3), min_length=1)  # the values of ‖v‖
    annotator_means: tuple[float, ...] = Field(default=(0, 1, 5), min_length=1)  # the μ_m of appendix C
    trials: int = Field(default=20_000, ge=2)  # how often each model is fitted
    seed: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.n <= self.d + self.m + 3:
            raise ValueError("n must exceed d + m + 3, for a finite variance")
        return self

    def mixture_variance(self) -> Row:
        """Return the variance of the Gaussian that best fits annotators N(μ_m, 1): simulated, exact and as printed.

        This is appendix C. The exact value is 1 + mean(μ_m²) − μ*².
        """
        random = np.random.default_rng(self.seed)
        means = np.array(self.annotator_means)
        labels = random.normal(random.choice(means, self.trials))
        return {
            **_estimate(np.square(labels - labels.mean()) * self.trials / (self.trials - 1)),
            "closed_form": float(1 + means.var()),
            "as_printed": float(len(means) - means.mean() + np.square(means).mean()),
        }

    def risks(self, strength: float) -> tuple[list[Row], list[Row]]:
        """Simulate the four models with ‖v‖ = `strength`, and compare their risks with the paper's formulas.

        Returns:
            A row for each of equations 9 to 12, and a row for each of Propositions E.1 and E.2.
        """
        problem = _LinearProblem(self, strength)
        chunk = max(1, NUMBERS_PER_CHUNK // (self.n * (self.d + self.m)))
        sizes = [min(chunk, self.trials - done) for done in range(0, self.trials, chunk)]
        simulated, terms = (
            np.hstack([list(draw(size)) for size in sizes])
            for draw in (problem.draw_losses, problem.draw_formula_terms)
        )

        noise_per_point = self.sigma**2 / self.n
        exact = [problem.bias + noise_per_point * self.d + problem.variance, problem.bias + noise_per_point * self.d]
        formulas = [
            exact[0] + np.zeros(self.trials),
            noise_per_point * terms[0],
            exact[1] + np.zeros(self.trials),
            noise_per_point * terms[1],
        ]
        rows = [
            {"strength": strength, "equation": number, "model": name, **_estimate(losses, formula)}
            for (number, name), losses, formula in zip(EQUATIONS.items(), simulated, formulas, strict=True)
        ]
        propositions = []
        for position, (name, left_side) in enumerate(
            {"E.1": problem.bias + problem.variance, "E.2": problem.bias}.items()
        ):
            gain = _estimate(
                simulated[2 * position] - simulated[2 * position + 1],
                formulas[2 * position] - formulas[2 * position + 1],
            )
            row: Row = {"strength": strength, "proposition": name, **gain, "pi_helps": gain["closed_form"] > 0}
            if self.m == 1:  # as printed, the expectation lacks its factor σ²/n
                row["sufficient"] = bool(left_side > noise_per_point * (2 * terms[2 + position].mean() + self.d))
                row["as_printed"] = bool(left_side > 2 * terms[2 + position].mean() + noise_per_point * self.d)
            propositions.append(row)
        return rows, propositions


def _estimate(draws: Array, formula: Array | None = None) -> dict[str, float]:
    """Return the mean of simulated `draws` and its standard error, with the mean of `formula` as the closed form.

    A formula with an expectation over A is itself estimated, from other draws. The standard error counts both.
    """
    variance = draws.var(ddof=1) + (0 if formula is None else formula.var(ddof=1))
    estimate = {"simulated": float(draws.mean()), "standard_error": float(np.sqrt(variance / len(draws)))}
    return estimate if formula is None else {**estimate, "closed_form": float(formula.mean())}


class _LinearProblem:
    """One random design X of shape (n, d), with its true weights. A is the privileged features, of shape (n, m).

    `bias` and `variance` are the two terms that the effect of A adds to the risk of a model that does not see A.
    """

    def __init__(self, setting: PrivilegedSetting, strength: float) -> None:
        self.random = np.random.default_rng(setting.seed)
        self.sigma = setting.sigma
        self.x = self.random.standard_normal((setting.n, setting.d))
        self.w = self.random.standard_normal(setting.d)
        self.v = np.full(setting.m, strength / np.sqrt(setting.m))
        self.mu = np.sin(2 * self.x @ self.random.standard_normal((setting.d, setting.m)))
        self.s = 0.5 + np.abs(self.x[:, :1])
        self.projection = self.x @ np.linalg.pinv(self.x)  # onto the columns of X
        self.bias = float(np.square((self.mu - self.projection @ self.mu) @ self.v).mean())
        self.variance = float((self.projection.diagonal() * (strength * self.s[:, 0]) ** 2).mean())

    def draw_losses(self, trials: int) -> Iterator[Array]:
        """Fit by least squares, and yield the losses of equations 9 to 12, each of shape (trials,).

        For the marginalised models, the product of the errors from two draws of A estimates the squared error of the
        mean over A.
        """
        target = self.x @ self.w + self.mu @ self.v
        noise = self.random.normal(0, self.sigma, (trials, len(self.x)))
        errors = []
        for a in (self._draw_privileged(trials), self._draw_privileged(trials)):
            y = (self.x @ self.w + a @ self.v + noise)[..., None]
            x_and_a = self._append_to_x(a)
            fit = np.linalg.solve(x_and_a.mT @ x_and_a, x_and_a.mT @ y)
            predictions = (self.projection @ y, self._append_to_x(self.mu) @ fit, x_and_a @ fit)
            errors.append([prediction[..., 0] - target for prediction in predictions])
        (plain, imputed, with_pi), (other_plain, _, other_with_pi) = errors
        for product in (plain**2, imputed**2, plain * other_plain, with_pi * other_with_pi):
            yield product.mean(1)

    def draw_formula_terms(self, trials: int) -> Iterator[Array]:
        """Yield four arrays of shape (trials,), whose means are E‖K‖², ‖E L‖² and the two expectations of Lemma E.5."""
        a = self._draw_privileged(trials)
        basis, triangle = np.linalg.qr(self._append_to_x(a))
        other_basis = np.linalg.qr(self._append_to_x(self._draw_privileged(trials)))[0]
        yield _squared_norm(self._append_to_x(self.mu) @ np.linalg.inv(triangle))
        yield _squared_norm(basis.mT @ other_basis)  # L projects onto [X, A]
        inside, outside = _squared_norm(self.projection @ a), _squared_norm(a - self.projection @ a)
        yield (inside + _squared_norm(self.mu)) / outside
        yield (inside + _squared_norm(a)) / outside

    def _draw_privileged(self, trials: int) -> Array:
        """Return draws of A, of shape (trials, n, m)."""
        return self.mu + self.s * self.random.standard_normal((trials, *self.mu.shape))

    def _append_to_x(self, a: Array) -> Array:
        """Return [X, A], of shape (..., n, d + m)."""
        return np.concatenate([np.broadcast_to(self.x, (*a.shape[:-1], self.x.shape[1])), a], axis=-1)


def _squared_norm(matrices: Any) -> Array:
    """Return the squared Frobenius norm of each matrix."""
    return np.asarray(np.square(matrices).sum((-2, -1)))
