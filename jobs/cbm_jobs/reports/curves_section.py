"""The section of the page that shows how much corrections help."""

import re
from dataclasses import replace

from cbm_core.answers.answer_model import AnswerModel
from cbm_core.answers.intervention_curves import Curve, Policy
from cbm_core.events import Emit, Notice
from cbm_core.saved.model import SavedModel
from cbm_core.schema import schema_for_scoring
from cbm_core.storage.files import read_json, sorted_glob
from cbm_distributed.launch.tasks import Launch
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.answers.intervene import DEFAULT_ORDERS, intervention_analysis
from cbm_jobs.answers.worker import InterventionOptions
from cbm_shards.format.dataset import Dataset

MOST_OUTPUTS = 2**26  # rows × groups × classes in one curve. Beyond that, a random sample of the rows is scored
FEWEST_ROWS = 1000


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
    """Measure the intervention curves of a split, and return them by their captions.

    Args:
        run: The run's folder, where `cbm intervene` may have stored curves of people's answers.
        model: The run's model.
        dataset: The data to score, with recorded concepts.
        split: The split to score.
        suffix: Ends the names of the run's analyses on this data. It is empty for the run's own data.
        answers: The model of how people answer.
        launch: Runs a job on the workers.
        emit: Gets progress and warnings.
    """
    policies: dict[str, Policy] = {"least sure first": "uncertain", "in random order": "random"}
    if all(concept.kind == "real" for concept in model.schema.concepts):
        del policies["least sure first"]
    schema = schema_for_scoring(model.schema, dataset.schema, with_concepts=True)
    groups = {concept.group for concept in schema.concepts}
    most_rows = max(FEWEST_ROWS, MOST_OUTPUTS // (len(groups) * schema.label.width))
    base_options = InterventionOptions("random", split, "zero", DEFAULT_ORDERS, seed=0, most_rows=most_rows)
    curves = {}
    for name, policy in policies.items():
        options = replace(base_options, policy=policy)
        result = intervention_analysis(run, model.config.method, dataset, schema, options, launch, emit).result
        of_sample = f", on {result['count']:,} random rows" if result["count"] < dataset.split(split).rows else ""
        curves[f"recorded values as overrides, {name}{of_sample}"] = result["curve"]
    if result["warning"]:
        emit(Notice(f"With answers as overrides: {result['warning']}", warning=True))
    if answers.settings.is_of_people:
        curves |= _stored_curves_of_people(run, split, suffix)
    else:
        options = replace(base_options, policy="informative", use="evidence", answer_model=answers)
        result = intervention_analysis(run, model.config.method, dataset, schema, options, launch, emit).result
        curves[f"recorded values as evidence, most informative first{of_sample}"] = result["curve"]
    return curves


def _stored_curves_of_people(run: RunFolder, split: str, suffix: str) -> dict[str, Curve]:
    """Return the curves that `cbm intervene --answers` measured last, if any.

    Recorded values have no mistakes, so their curves alone would make overrides look safe.
    """
    file_name = re.compile(rf"intervene-\w+-{split}-answers(-evidence)?{re.escape(suffix)}\.json")
    results = [
        read_json(path) for path in sorted_glob(run.analyses, "intervene-*.json") if file_name.fullmatch(path.name)
    ]
    if not results:
        return {}
    latest = max(results, key=lambda result: result["points"][0]["time"])
    uses = {"override": "overrides", "evidence": "evidence"}
    return {f"the given answers as {uses[use]}": curve for use, curve in latest["curves"].items()}
