"""The studies: which models each one trains, and the figures that the papers give for them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

BEST_LAYER = "best"  # as a model's `probe`: try every layer, and take the best on val


@dataclass(frozen=True)
class PaperModel:
    """One row of a paper's table."""

    name: str
    recipe: str
    published: Mapping[str, float] = field(default_factory=dict)  # the paper's figures, by metric
    point: Mapping[str, Any] = field(default_factory=dict)  # config keys that the study varies; never overridden
    settings: Mapping[str, Any] = field(default_factory=dict)  # other config keys, which an override may replace
    probe: str | None = None  # the layer from which a linear probe predicts the concepts, if the model does not
    seeds: int | None = None  # how many it has, if fewer than its benchmark


@dataclass(frozen=True)
class Benchmark:
    """A data set, as a paper used it."""

    name: str
    source: str  # where the published figures come from
    seeds: int  # how many the paper averages over
    metrics: tuple[str, ...]  # the table's columns. The first is the label's metric
    images: int  # the size of `counted_splits` together, by which other data is recognised
    counted_splits: tuple[str, ...] = ("train", "val", "test")


@dataclass(frozen=True)
class Study:
    """An experiment that trains models on a data set."""

    description: str
    benchmark: Benchmark
    models: Sequence[PaperModel]
    kind: Literal["table", "interventions", "data-efficiency"] = "table"
    policy: Literal["random", "fixed"] = "random"  # the order in which interventions correct concepts


CUB = Benchmark("CUB", "Koh et al. 2020", 3, ("error", "concept_error"), 11_788)
TRAVELING_BIRDS = replace(CUB, name="TravelingBirds", source="third parties' notes on Koh et al. 2020")
OAI = Benchmark("OAI", "Koh et al. 2020", 5, ("rmse", "concept_rmse"), 36_369)
COLLIER = "Collier et al. 2022"
CIFAR10H = Benchmark("CIFAR-10H", f"third parties' notes on {COLLIER}", 10, ("nll", "accuracy"), 50_000, ("test",))
IMAGENET = Benchmark("ImageNet", COLLIER, 10, ("nll", "accuracy"), 1_331_167)


def _models_with_figures(
    benchmark: Benchmark, folder: str, figures: Mapping[str, tuple[float, ...]]
) -> dict[str, PaperModel]:
    """Return a model for each recipe of `folder` in `figures`, which follow the order of the benchmark's metrics."""
    return {
        name: PaperModel(name, f"{folder}/{name}", dict(zip(benchmark.metrics, published, strict=False)))
        for name, published in figures.items()
    }


CUB_MODELS = _models_with_figures(
    CUB,
    "cub",
    {
        "independent": (0.240, 0.034),
        "sequential": (0.243, 0.034),
        "joint": (0.199, 0.031),
        "standard": (0.175, 0.093),
        "baseline": (0.173,),
        "multitask": (0.162,),
    },
)
CUB_MODELS["standard"] = replace(CUB_MODELS["standard"], probe="concept_head")
TRAVELING_BIRDS_MODELS = _models_with_figures(
    TRAVELING_BIRDS, "cub", {"standard": (0.627,), "joint": (0.482,), "sequential": (0.496,), "independent": (0.482,)}
)
TRAVELING_BIRDS_MODELS["standard"] = replace(TRAVELING_BIRDS_MODELS["standard"], probe="concept_head")
OAI_MODELS = _models_with_figures(
    OAI,
    "oai",
    {
        "independent": (0.435, 0.529),
        "sequential": (0.418, 0.527),
        "joint": (0.418, 0.543),
        "standard": (0.441, 0.680),
        "baseline": (0.443,),
        "multitask": (0.425,),
    },
)
OAI_MODELS["standard"] = replace(OAI_MODELS["standard"], probe=BEST_LAYER)
SENN = PaperModel("senn", "oai/senn", {"concept_rmse": 0.676}, probe="concept_layer", seeds=2)
CIFAR10H_MODELS = _models_with_figures(
    CIFAR10H,
    "cifar10h",
    {
        "baseline": (1.058, 0.670),
        "marginalisation": (1.119, 0.703),
        "tram": (0.980, 0.701),
        "het-tram": (0.972, 0.704),
        "distill": (1.121, 0.702),
        "distilled-tram": (0.941, 0.718),
    },
)
IMAGENET_MODELS = _models_with_figures(
    IMAGENET,
    "imagenet",
    {
        "baseline": (1.264, 0.717),
        "marginalisation": (1.217, 0.726),
        "tram": (1.225, 0.725),
        "het-tram": (1.207, 0.728),
        "distill": (1.216, 0.727),
        "distilled-tram": (1.154, 0.738),
        "two-step-no-pi": (1.265, 0.717),
        "two-step-tram": (1.226, 0.727),
    },
)
BOTTLENECKS = ("independent", "sequential", "joint")
TRAM_ROWS_WITH_FIGURES = tuple(CIFAR10H_MODELS)
TRAM_ROWS_WITHOUT_FIGURES = ("zero-imputation", "mean-imputation", "het-dropout", "miml-fcn", "distill-no-pi")


def _pick(models: Mapping[str, PaperModel], *names: str) -> list[PaperModel]:
    """Return the named models, in that order."""
    return [models[name] for name in names]


def _tram_table(models: Mapping[str, PaperModel], folder: str) -> list[PaperModel]:
    """Return the rows of the main table of Collier et al., with those for which no figure is known last."""
    return [
        *_pick(models, *TRAM_ROWS_WITH_FIGURES),
        *(PaperModel(name, f"{folder}/{name}") for name in TRAM_ROWS_WITHOUT_FIGURES),
    ]


def _on_subsets(
    models: Mapping[str, PaperModel], key: str, sizes: Sequence[float], whole: float | None
) -> list[PaperModel]:
    """Return the models of a data-efficiency study, each with the config's `key` set to each size.

    `whole` is the size that means all the data. The paper gives only those results as numbers.
    """
    return [
        replace(model, point={key: size}, probe=None, published=model.published if size == whole else {})
        for model in _pick(models, *BOTTLENECKS, "standard")
        for size in (*sizes, whole)
    ]


JOINT_FROM_PROBABILITIES = PaperModel(
    "joint-from-probabilities", "cub/joint", point={"method.connection": "probabilities"}
)
OAI_CONTROL = PaperModel(
    "control", "oai/joint", point={"method.concept_weight": 0.01}, settings={"optimizer.lr": 0.00005}
)
TRAM_ON_ANNOTATORS = PaperModel(
    "tram-on-annotators", "imagenet/tram", {"nll": 1.246, "accuracy": 0.720}, {"privileged.columns": "annotator"}
)

STUDIES = {
    "cub-table": Study("Koh et al.: label and concept errors on CUB", CUB, list(CUB_MODELS.values())),
    "cub-interventions": Study(
        "Koh et al.: correcting CUB's concepts, in random order",
        CUB,
        [*_pick(CUB_MODELS, *BOTTLENECKS), JOINT_FROM_PROBABILITIES],
        "interventions",
    ),
    "cub-data-efficiency": Study(
        "Koh et al.: training on 1 to 15 birds of each species",
        CUB,
        _on_subsets(CUB_MODELS, "subset.per_class", (1, 3, 7, 10, 15), None),
        "data-efficiency",
    ),
    "cub-probes": Study(
        "Koh et al.: concepts read off a standard model of CUB", CUB, _pick(CUB_MODELS, "joint", "standard")
    ),
    "traveling-birds": Study(
        "Koh et al., Table 3: birds whose backgrounds change in test",
        TRAVELING_BIRDS,
        list(TRAVELING_BIRDS_MODELS.values()),
    ),
    "oai-table": Study("Koh et al.: label and concept errors on OAI", OAI, list(OAI_MODELS.values())),
    "oai-interventions": Study(
        "Koh et al.: correcting OAI's concepts, the most helpful first",
        OAI,
        [*_pick(OAI_MODELS, *BOTTLENECKS), OAI_CONTROL],
        "interventions",
        "fixed",
    ),
    "oai-data-efficiency": Study(
        "Koh et al.: training on 10% to all of OAI",
        OAI,
        _on_subsets(OAI_MODELS, "subset.fraction", (0.1, 0.2, 0.5), 1),
        "data-efficiency",
    ),
    "oai-probes": Study(
        "Koh et al.: concepts read off a standard model and SENN", OAI, [*_pick(OAI_MODELS, "joint", "standard"), SENN]
    ),
    "cifar10h-table": Study(
        "Collier et al.: TRAM and its rivals on CIFAR-10H", CIFAR10H, _tram_table(CIFAR10H_MODELS, "cifar10h")
    ),
    "imagenet-table": Study(
        "Collier et al.: TRAM and its rivals on relabelled ImageNet",
        replace(IMAGENET, source=f"{COLLIER} for baseline and tram, and otherwise from third parties' notes"),
        _tram_table(IMAGENET_MODELS, "imagenet"),
    ),
    "imagenet-two-step": Study(
        "Collier et al., Table 6: TRAM in one step and in two",
        IMAGENET,
        _pick(IMAGENET_MODELS, "baseline", "two-step-no-pi", "tram", "two-step-tram"),
    ),
    "imagenet-ablation": Study(
        "Collier et al., Table 7: TRAM with less privileged information",
        IMAGENET,
        [*_pick(IMAGENET_MODELS, "baseline", "tram"), TRAM_ON_ANNOTATORS],
    ),
}
