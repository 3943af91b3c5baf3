"""Each experiment's models, and the figures that were published for them. docs/papers.md gives the sources."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

BEST_LAYER = "best"


@dataclass(frozen=True)
class Model:
    name: str
    recipe: str
    published: Mapping[str, float] = field(default_factory=dict)
    point: Mapping[str, Any] = field(default_factory=dict)  # what the experiment varies, which no override may set
    settings: Mapping[str, Any] = field(default_factory=dict)
    probe: str | None = None  # the layer that its concepts are read off
    most_seeds: int | None = None  # unless an override gives the seeds


@dataclass(frozen=True)
class Benchmark:
    name: str
    source: str  # of the published figures
    seeds: int
    metrics: tuple[str, ...]
    images: int
    counted_splits: tuple[str, ...] = ("train", "val", "test")


@dataclass(frozen=True)
class Study:
    what: str
    benchmark: Benchmark
    models: Sequence[Model]
    kind: Literal["table", "interventions", "data-efficiency"] = "table"
    policy: Literal["random", "fixed"] = "random"


CUB = Benchmark("CUB", "Koh et al. 2020", 3, ("error", "concept_error"), 11_788)
OAI = Benchmark("OAI", "Koh et al. 2020", 5, ("rmse", "concept_rmse"), 36_369)
COLLIER = "Collier et al. 2022"
CIFAR10H = Benchmark("CIFAR-10H", f"third parties' notes on {COLLIER}", 10, ("nll", "accuracy"), 50_000, ("test",))
IMAGENET = Benchmark("ImageNet", COLLIER, 10, ("nll", "accuracy"), 1_331_167)


def _models(benchmark: Benchmark, folder: str, figures: Mapping[str, tuple[float, ...]]) -> dict[str, Model]:
    return {
        name: Model(name, f"{folder}/{name}", dict(zip(benchmark.metrics, published, strict=False)))
        for name, published in figures.items()
    }


cub = _models(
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
cub["standard"] = replace(cub["standard"], probe="concept_head")
oai = _models(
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
oai["standard"] = replace(oai["standard"], probe=BEST_LAYER)
senn = Model("senn", "oai/senn", {"concept_rmse": 0.676}, probe="concept_layer", most_seeds=2)
cifar10h = _models(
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
imagenet = _models(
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
TRAM_TABLE = tuple(cifar10h)
ALSO_IN_TRAM_TABLE = ("zero-imputation", "mean-imputation", "het-dropout", "miml-fcn", "distill-no-pi")


def _chosen(models: Mapping[str, Model], *names: str) -> list[Model]:
    return [models[name] for name in names]


def _tram_table(models: Mapping[str, Model], folder: str) -> list[Model]:
    return [*_chosen(models, *TRAM_TABLE), *(Model(name, f"{folder}/{name}") for name in ALSO_IN_TRAM_TABLE)]


def _on_less_data(models: Mapping[str, Model], key: str, sizes: Sequence[float], whole: float | None) -> list[Model]:
    """Only the figures for all the data are published as numbers."""
    return [
        replace(model, point={key: size}, probe=None, published=model.published if size == whole else {})
        for model in _chosen(models, *BOTTLENECKS, "standard")
        for size in (*sizes, whole)
    ]


from_probabilities = Model("joint-from-probabilities", "cub/joint", point={"method.connection": "probabilities"})
control = Model("control", "oai/joint", point={"method.concept_weight": 0.01}, settings={"optimizer.lr": 0.00005})
reduced_pi = Model(
    "tram-on-annotators", "imagenet/tram", {"nll": 1.246, "accuracy": 0.720}, {"privileged.columns": "annotator"}
)

STUDIES = {
    "cub-table": Study("Koh et al.: label and concept errors on CUB", CUB, list(cub.values())),
    "cub-interventions": Study(
        "Koh et al.: correcting CUB's concepts, in random order",
        CUB,
        [*_chosen(cub, *BOTTLENECKS), from_probabilities],
        "interventions",
    ),
    "cub-data-efficiency": Study(
        "Koh et al.: training on 1 to 15 birds of each species",
        CUB,
        _on_less_data(cub, "subset.per_class", (1, 3, 7, 10, 15), None),
        "data-efficiency",
    ),
    "cub-probes": Study(
        "Koh et al.: concepts read off a standard model of CUB", CUB, _chosen(cub, "joint", "standard")
    ),
    "oai-table": Study("Koh et al.: label and concept errors on OAI", OAI, list(oai.values())),
    "oai-interventions": Study(
        "Koh et al.: correcting OAI's concepts, the most helpful first",
        OAI,
        [*_chosen(oai, *BOTTLENECKS), control],
        "interventions",
        "fixed",
    ),
    "oai-data-efficiency": Study(
        "Koh et al.: training on 10% to all of OAI",
        OAI,
        _on_less_data(oai, "subset.fraction", (0.1, 0.2, 0.5), 1),
        "data-efficiency",
    ),
    "oai-probes": Study(
        "Koh et al.: concepts read off a standard model and SENN", OAI, [*_chosen(oai, "joint", "standard"), senn]
    ),
    "cifar10h-table": Study(
        "Collier et al.: TRAM and its rivals on CIFAR-10H", CIFAR10H, _tram_table(cifar10h, "cifar10h")
    ),
    "imagenet-table": Study(
        "Collier et al.: TRAM and its rivals on relabelled ImageNet",
        replace(IMAGENET, source=f"{COLLIER} for baseline and tram, and otherwise from third parties' notes"),
        _tram_table(imagenet, "imagenet"),
    ),
    "imagenet-two-step": Study(
        "Collier et al., Table 6: TRAM in one step and in two",
        IMAGENET,
        _chosen(imagenet, "baseline", "two-step-no-pi", "tram", "two-step-tram"),
    ),
    "imagenet-ablation": Study(
        "Collier et al., Table 7: TRAM with less privileged information",
        IMAGENET,
        [*_chosen(imagenet, "baseline", "tram"), reduced_pi],
    ),
}
