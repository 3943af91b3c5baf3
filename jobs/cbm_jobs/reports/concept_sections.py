"""The parts of the page that say what the model has learnt: each class's rule, and what each concept looks like."""

from functools import cache, partial
from typing import Any

from cbm_core.events import Emit
from cbm_core.inference.rules import class_rules
from cbm_core.models.bottleneck import Correctable
from cbm_core.saved.model import SavedModel
from cbm_core.schema import unit_names
from cbm_distributed.launch.tasks import Launch
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.analysis import feature_store
from cbm_jobs.analyses.worker import extremes_run
from cbm_jobs.prediction.image_sources import packed_pixels
from cbm_jobs.reports.pictures import data_url
from cbm_shards.format.dataset import Dataset

MOST_TERMS, TERMS_OF_A_LONG_RULE = 12, 5
MOST_PICTURES, AT_EACH_END, SIDE = 1000, 4, 112


def constant_concepts(model: SavedModel) -> list[str]:
    """Those that never varied in training, and that the label head therefore does not read."""
    if not isinstance(model.predictor, Correctable):
        return []
    return [c.name for c, varies in zip(model.schema.concepts, model.predictor.varies, strict=True) if not varies]


def rules_section(model: SavedModel) -> list[dict[str, Any]]:
    """Each rule has a line for each unit of the bottleneck. A long one has only its largest terms."""
    is_sparse, found = getattr(model.config.method, "concepts_per_class", None), []
    units = [(concept.name, category) for concept in model.schema.concepts for category in concept.categories or [""]]
    positions = {unit: position for position, unit in enumerate(units)}
    for name, (start, terms) in class_rules(model.predictor, model.schema).items():
        shown = terms if is_sparse or len(terms) <= MOST_TERMS else terms[:TERMS_OF_A_LONG_RULE]
        lines = [
            {"concept": term.concept, "category": category, "points": points, "unit": positions[term.concept, category]}
            for term in shown
            for category, points in term.points.items()
        ]
        found.append({"name": name, "start": start, "lines": lines, "more": len(terms) - len(shown)})
    return found


def extremes_section(
    run: RunFolder, model: SavedModel, dataset: Dataset, split: str, launch: Launch, emit: Emit
) -> list[dict[str, Any]]:
    """The images that most and least show each concept that was learnt. Of very many, only the first have room."""
    concepts, constant = model.schema.concepts, set(constant_concepts(model))
    owners = [concept.name for concept in concepts for _ in range(concept.width)]
    units = [(unit, name) for unit, name in enumerate(unit_names(concepts)) if owners[unit] not in constant]
    units = units[: MOST_PICTURES // 2]
    count = max(1, min(AT_EACH_END, MOST_PICTURES // (2 * len(units)), dataset.split(split).images // 2))
    with feature_store(run) as store:
        most, least = launch(partial(extremes_run, run.path, dataset.folder, split, store, count), emit)
    samples, names = dataset.samples(split), dataset.image_names(split)

    @cache
    def picture(sample: int) -> dict[str, str]:
        return {"name": names[sample].as_py(), "url": data_url(packed_pixels(samples, sample), SIDE, quality=70)}

    return [
        {"name": name, "most": list(map(picture, most[unit])), "least": list(map(picture, least[unit]))}
        for unit, name in units
    ]
