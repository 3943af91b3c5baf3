"""The parts of the page that say what the model has learnt: each class's rule, and what each concept looks like."""

from functools import cache, partial
from typing import Any

from cbm_core.evaluation.rules import class_rules
from cbm_core.events import Emit
from cbm_core.saved.model import SavedModel
from cbm_core.schema import unit_names
from cbm_distributed.launch.tasks import Launch
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.analyses import extremes_run
from cbm_jobs.analyses.analysis import feature_store
from cbm_jobs.inference.image_sources import packed_pixels
from cbm_jobs.reports.pictures import data_url
from cbm_shards.format.dataset import Dataset

MOST_TERMS, TERMS_OF_A_LONG_RULE = 12, 5
MOST_PICTURES, AT_EACH_END, SIDE = 1000, 4, 112


def rules_section(model: SavedModel) -> list[dict[str, Any]]:
    is_sparse, found = getattr(model.config.method, "concepts_per_class", None), []
    for name, (start, terms) in class_rules(model.predictor, model.schema).items():
        shown = terms if is_sparse or len(terms) <= MOST_TERMS else terms[:TERMS_OF_A_LONG_RULE]
        found.append({"name": name, "start": start, "terms": shown, "more": len(terms) - len(shown)})
    return found


def extremes_section(
    run: RunFolder, model: SavedModel, dataset: Dataset, split: str, launch: Launch, emit: Emit
) -> list[dict[str, Any]]:
    """With very many concepts, only the first have room."""
    units = unit_names(model.schema.concepts)[: MOST_PICTURES // 2]
    count = max(1, min(AT_EACH_END, MOST_PICTURES // (2 * len(units)), dataset.split(split).images // 2))
    with feature_store(run) as store:
        most, least = launch(partial(extremes_run, run.path, dataset.folder, split, store, count), emit)
    samples, names = dataset.samples(split), dataset.image_names(split)

    @cache
    def picture(sample: int) -> dict[str, str]:
        return {"name": names[sample].as_py(), "url": data_url(packed_pixels(samples, sample), SIDE, quality=70)}

    return [
        {"name": name, "most": list(map(picture, high)), "least": list(map(picture, low))}
        for name, high, low in zip(units, most, least, strict=False)
    ]
