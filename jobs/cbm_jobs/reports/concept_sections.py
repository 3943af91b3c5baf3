"""The sections of the page that show what the model has learnt: each class's rule, and examples of each concept."""

from functools import cache, partial
from typing import Any

from cbm_core.events import Emit
from cbm_core.inference.rules import class_rules
from cbm_core.models.bottleneck import Correctable
from cbm_core.saved.model import SavedModel
from cbm_core.schema import unit_names
from cbm_distributed.launch.tasks import Launch
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.run_data import open_feature_store
from cbm_jobs.analyses.worker import find_extreme_images
from cbm_jobs.prediction.image_sources import read_packed_image
from cbm_jobs.reports.pictures import data_url
from cbm_shards.format.dataset import Dataset

MAX_TERMS = 12  # of a dense rule that is shown whole
TERMS_OF_A_LONG_RULE = 5
MAX_PICTURES = 1000
PICTURES_AT_EACH_END = 4
PICTURE_SIDE = 112


def constant_concepts(model: SavedModel) -> list[str]:
    """Return the names of the concepts that never varied in training. The label head does not read them."""
    if not isinstance(model.predictor, Correctable):
        return []
    return [
        concept.name
        for concept, varies in zip(model.schema.concepts, model.predictor.varies, strict=True)
        if not varies
    ]


def rules_section(model: SavedModel) -> list[dict[str, Any]]:
    """Return each class's rule, with a line for each unit of the bottleneck. A long rule has only its largest terms."""
    is_sparse = bool(getattr(model.config.method, "concepts_per_class", None))
    rules = []
    units = [(concept.name, category) for concept in model.schema.concepts for category in concept.categories or [""]]
    positions = {unit: position for position, unit in enumerate(units)}
    for name, (start, terms) in class_rules(model.predictor, model.schema).items():
        shown = terms if is_sparse or len(terms) <= MAX_TERMS else terms[:TERMS_OF_A_LONG_RULE]
        lines = [
            {"concept": term.concept, "category": category, "points": points, "unit": positions[term.concept, category]}
            for term in shown
            for category, points in term.points.items()
        ]
        rules.append({"name": name, "start": start, "lines": lines, "more": len(terms) - len(shown)})
    return rules


def extremes_section(
    run: RunFolder, model: SavedModel, dataset: Dataset, split: str, launch: Launch, emit: Emit
) -> list[dict[str, Any]]:
    """Return, for each concept that was learnt, the images in which the model sees it most and least.

    With over 125 units, each gets fewer than four images at each end. Only the first 500 units are shown.

    Args:
        run: The run's folder.
        model: The run's model.
        dataset: The data from which the images come.
        split: The split from which they come.
        launch: Runs a job on the workers.
        emit: Gets progress.
    """
    concepts = model.schema.concepts
    constant = set(constant_concepts(model))
    concept_of_unit = [concept.name for concept in concepts for _ in range(concept.width)]
    units = [(unit, name) for unit, name in enumerate(unit_names(concepts)) if concept_of_unit[unit] not in constant]
    units = units[: MAX_PICTURES // 2]
    count = max(1, min(PICTURES_AT_EACH_END, MAX_PICTURES // (2 * len(units)), dataset.split(split).images // 2))
    with open_feature_store(run) as store:
        most, least = launch(partial(find_extreme_images, run.path, dataset.folder, split, store, count), emit)
    samples = dataset.samples(split)
    names = dataset.image_names(split)

    @cache
    def picture(sample: int) -> dict[str, str]:
        return {
            "name": names[sample].as_py(),
            "url": data_url(read_packed_image(samples, sample), PICTURE_SIDE, quality=70),
        }

    return [
        {"name": name, "most": list(map(picture, most[unit])), "least": list(map(picture, least[unit]))}
        for unit, name in units
    ]
