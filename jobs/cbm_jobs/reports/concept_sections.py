"""The sections of the page that show what the model has learnt: the rules, each concept's examples, and its verdict."""

from functools import partial
from typing import Any

from cbm_core.evaluation.recitation import describe_sights, overall_sight
from cbm_core.events import Emit
from cbm_core.inference.rules import class_rules
from cbm_core.models.bottleneck import Correctable
from cbm_core.saved.model import SavedModel
from cbm_core.schema import Schema, unit_names
from cbm_distributed.launch.tasks import Launch
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.run_data import open_feature_store
from cbm_jobs.analyses.sights import judge_run_concepts
from cbm_jobs.analyses.worker import find_extreme_images
from cbm_jobs.common.pictures import data_url, read_packed_image
from cbm_shards.format.dataset import Dataset

MAX_TERMS = 12  # of a dense rule that is shown whole
TERMS_OF_A_LONG_RULE = 5
MAX_PICTURES = 1000
PICTURES_AT_EACH_END = 4
PICTURE_SIDE = 256  # enough to be enlarged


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
) -> dict[str, Any]:
    """Return the `concepts` that were learnt, with the images in which each is highest and lowest, and their `urls`.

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

    def pictures(of_end: list[int]) -> list[dict[str, Any]]:
        return [{"sample": sample, "name": names[sample].as_py()} for sample in of_end]

    shown = {sample for unit, _ in units for sample in (*most[unit], *least[unit])}
    return {
        "concepts": [
            {
                "unit": unit,
                "name": name,
                "concept": concept_of_unit[unit],
                "most": pictures(most[unit]),
                "least": pictures(least[unit]),
            }
            for unit, name in units
        ],
        "urls": {sample: data_url(read_packed_image(samples, sample), PICTURE_SIDE, quality=65) for sample in shown},
    }


def sights_section(
    run: RunFolder, dataset: Dataset, schema: Schema, split: str, launch: Launch, emit: Emit
) -> dict[str, Any]:
    """Return the template's variables on which concepts are seen, or none if the `dataset` cannot show that.

    `schema` is the model's coding of the data. The other arguments are as for `extremes_section`.
    """
    if not (schema.concepts and schema.label.classes and "train" in dataset.manifest.splits):
        return {}
    with open_feature_store(run) as store:
        sights = launch(partial(judge_run_concepts, run.path, dataset.folder, schema, store, split), emit)
    if not sights:
        return {}
    by_concept = {sight["concept"]: sight for sight in sights}
    return {"sights": by_concept, "sight": overall_sight(sights), "sight_sentence": describe_sights(sights)}
