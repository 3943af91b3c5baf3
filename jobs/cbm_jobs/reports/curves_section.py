"""The part of the page that shows what corrections are worth."""

import re
from dataclasses import replace

from cbm_core.answers.answer_model import AnswerModel
from cbm_core.answers.intervention_curves import Curve, Policy
from cbm_core.events import Emit, Notice
from cbm_core.saved.model import SavedModel
from cbm_core.schema import schema_for_scoring
from cbm_core.storage.files import files_in, read_json
from cbm_distributed.launch.tasks import Launch
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.answers.intervene import ORDERS, intervention_analysis
from cbm_jobs.answers.worker import InterventionOptions
from cbm_shards.format.dataset import Dataset


def curves_section(
    run: RunFolder,
    model: SavedModel,
    dataset: Dataset,
    split: str,
    suffix: str,
    answers: AnswerModel,
    launch: Launch,
    emit: Emit,
) -> dict[str, Curve]:
    """The intervention curves of a split, by their captions."""
    policies: dict[str, Policy] = {"least sure first": "uncertain", "in random order": "random"}
    if all(concept.kind == "real" for concept in model.schema.concepts):
        del policies["least sure first"]
    schema = schema_for_scoring(model.schema, dataset.schema, with_concepts=True)
    options, curves = InterventionOptions("random", split, "zero", ORDERS, seed=0), {}
    for name, policy in policies.items():
        chosen = replace(options, policy=policy)
        result = intervention_analysis(run, model.config.method, dataset, schema, chosen, launch, emit).result
        curves[f"recorded values as overrides, {name}"] = result["curve"]
    if result["warning"]:
        emit(Notice(f"With answers as overrides: {result['warning']}", warning=True))
    if answers.settings.is_of_people:
        curves |= _curves_of_people(run, split, suffix)
    else:
        chosen = replace(options, policy="informative", use="evidence", answer_model=answers)
        result = intervention_analysis(run, model.config.method, dataset, schema, chosen, launch, emit).result
        curves["recorded values as evidence, most informative first"] = result["curve"]
    return curves


def _curves_of_people(run: RunFolder, split: str, suffix: str) -> dict[str, Curve]:
    """As `cbm intervene --answers` last measured them. Recorded values would make overrides look safe."""
    names = re.compile(rf"intervene-\w+-{split}-answers(-evidence)?{re.escape(suffix)}\.json")
    found = [read_json(path) for path in files_in(run.analyses, "intervene-*.json") if names.fullmatch(path.name)]
    if not found:
        return {}
    latest = max(found, key=lambda result: result["points"][0]["time"])
    uses = {"override": "overrides", "evidence": "evidence"}
    return {f"the given answers as {uses[use]}": curve for use, curve in latest["curves"].items()}
