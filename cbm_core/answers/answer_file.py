"""A run's `answers.safetensors`: how people answer, as assumed or fitted for that run's model."""

import json
import math
from typing import Protocol

from cbm_core.answers.answer_model import AnswerModel, AnswerSettings
from cbm_core.answers.assumed_people import answer_model_without_data
from cbm_core.answers.fitting import cautious_weight
from cbm_core.answers.uses import USES
from cbm_core.config import RunConfig
from cbm_core.errors import Damaged, UserError, check_choice
from cbm_core.models.bottleneck import Correctable
from cbm_core.models.method import Predictor
from cbm_core.schema import Schema
from cbm_core.storage.files import PathLike, locate
from cbm_core.storage.tensor_files import load_with_metadata, save_tensors, tensors_checksum

FORMAT_VERSION = 2
FILE = "answers.safetensors"
STRONGEST_OLD_ANSWER = 10  # the most by which one answer may multiply a class's odds, after `upgrade_answer_model`


class TrainedModel(Protocol):
    """What is needed here of a `SavedModel`, which imports this module."""

    @property
    def predictor(self) -> Predictor: ...
    @property
    def schema(self) -> Schema: ...
    @property
    def config(self) -> RunConfig: ...


def takes_evidence(model: TrainedModel) -> bool:
    """True for a bottleneck, and for any other classifier with one encoder whose data had concepts."""
    has_one_encoder = type(model.predictor).forward is Predictor.forward
    has_classes = model.predictor.predicts_label and not model.schema.label.is_real
    return isinstance(model.predictor, Correctable) or (has_one_encoder and has_classes and bool(model.schema.concepts))


def check_use(model: TrainedModel, use: str) -> None:
    """Raise unless the model can take values of concepts in this way."""
    check_choice("--use", use, USES)
    if not (isinstance(model.predictor, Correctable) if use == "override" else takes_evidence(model)):
        other_way = ", or give people's answers as evidence" if takes_evidence(model) else ""
        raise UserError(
            f"A {model.config.method.name} model does not predict its label from concepts, so there is nothing to "
            f"correct or explain. Train cem or sequential{other_way}."
        )


def save_answer_model(answers: AnswerModel, model: TrainedModel, run: PathLike) -> None:
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "model": tensors_checksum(model.predictor.state_dict()),
        "settings": answers.settings.model_dump_json(),
    }
    save_tensors(locate(run) / FILE, answers.state_dict(), metadata)


def stored_answer_model(model: TrainedModel, run: PathLike) -> AnswerModel | None:
    """The answer model in the run's folder, or None if there is none."""
    if not (path := locate(run) / FILE).is_file():
        return None
    mending = f"Remove it, and `cbm intervene {run}` writes it again."
    try:
        tensors, metadata = load_with_metadata(path)
        if (version := int(metadata["format_version"])) > FORMAT_VERSION:
            raise UserError(f"{path} is from a later release of cbm-tram. Upgrade to read it.")
        if metadata["model"] != tensors_checksum(model.predictor.state_dict()):
            raise UserError(f"{path} was fitted for another model. {mending}")
        answers = AnswerModel(model.schema, AnswerSettings.model_validate(json.loads(metadata["settings"])))
        answers.load_state_dict(tensors)
    except Damaged as damage:
        raise Damaged(f"{damage} {mending}") from None
    except (KeyError, ValueError, RuntimeError):
        raise Damaged(f"{path} is not a model of answers. {mending}") from None
    return upgrade_answer_model(answers, model.schema) if version == 1 else answers


def upgrade_answer_model(answers: AnswerModel, schema: Schema) -> AnswerModel:
    """From version 1, where a model that was not fitted on people took them to be perfect. This limits its trust."""
    settings = answers.settings
    if settings.is_of_people:
        return answers
    if settings.route == "concepts":
        answers = answer_model_without_data(schema)
        answers.update(**settings.model_dump(include={"temperature", "concept_temperature", "costs", "sure"}))
        return answers
    weight = min(settings.weight, cautious_weight(schema) / 2)  # its likelihoods are about twice as steep
    if weight:
        lowest = answers.log_likelihood.amax(1, keepdim=True) - math.log(STRONGEST_OLD_ANSWER) / weight
        answers.log_likelihood.clamp_(min=lowest)
    answers.update(weight=weight, rows=0)
    return answers


def has_answer_model(model: TrainedModel, run: PathLike | None) -> bool:
    """True if `load_answer_model` has one to give."""
    has_file = run is not None and (locate(run) / FILE).is_file()
    return isinstance(model.predictor, Correctable) or (takes_evidence(model) and has_file)


def load_answer_model(model: TrainedModel, run: PathLike | None) -> AnswerModel:
    """The run's answer model. A bottleneck that has none gets a cautious one, which needs no data."""
    check_use(model, "evidence")
    if run is not None and (answers := stored_answer_model(model, run)) is not None:
        return answers
    if not isinstance(model.predictor, Correctable):
        raise UserError(f"{run} has no model of how people answer. `cbm intervene {run}` writes one.")
    return answer_model_without_data(model.schema)


def answer_model_notice(answers: AnswerModel, run: PathLike | None) -> str | None:
    """A sentence for the user if answers will help less than they could, and else None."""
    if not answers.settings.rows:
        return (
            f"{run or 'The model'} has no answer model of this release, so answers are given little weight. "
            f"`cbm intervene {run or 'RUN'}` writes one."
        )
    if not answers.settings.weight:
        return f"Answers change nothing in {run}, since those that it was fitted on did not help on val."
    return None
