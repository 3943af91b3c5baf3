"""Saves and loads a run's answer model, which is its `answers.safetensors`."""

import json
import math
from typing import Protocol

from cbm_core.answers.answer_model import AnswerModel, AnswerSettings
from cbm_core.answers.assumed_people import answer_model_without_data
from cbm_core.answers.evidence import USES
from cbm_core.answers.fitting import cautious_weight
from cbm_core.confidence.stored import as_tensors, split_tensors
from cbm_core.config import RunConfig
from cbm_core.errors import Damaged, UserError, check_choice
from cbm_core.models.bottleneck import Correctable
from cbm_core.models.method import Predictor
from cbm_core.schema import Schema
from cbm_core.storage.files import PathLike, to_location
from cbm_core.storage.tensor_files import load_with_metadata, save_tensors, tensors_checksum

FORMAT_VERSION = 2
FILE_NAME = "answers.safetensors"
STRONGEST_OLD_ANSWER = 10  # after `upgrade_answer_model`, one answer multiplies a class's odds by at most this


class TrainedModel(Protocol):
    """The parts of a `SavedModel` that this module needs. `SavedModel` imports this module, so it cannot be named."""

    @property
    def predictor(self) -> Predictor:
        """The network."""

    @property
    def schema(self) -> Schema:
        """The label and the concepts that the model was trained on."""

    @property
    def config(self) -> RunConfig:
        """The config that the model was trained with."""


def takes_evidence(model: TrainedModel) -> bool:
    """Return whether people's answers can be evidence for `model`.

    That is so for a bottleneck, and for any other classifier with one encoder whose data had concepts.
    """
    has_one_encoder = type(model.predictor).forward is Predictor.forward
    has_classes = model.predictor.predicts_label and bool(model.schema.label.classes)
    return isinstance(model.predictor, Correctable) or (has_one_encoder and has_classes and bool(model.schema.concepts))


def check_use(model: TrainedModel, use: str) -> None:
    """Raise a `UserError` unless `model` can take values of concepts as `use` says: "evidence" or "override"."""
    check_choice("--use", use, USES)
    is_possible = isinstance(model.predictor, Correctable) if use == "override" else takes_evidence(model)
    if not is_possible:
        alternative = ", or give people's answers as evidence" if takes_evidence(model) else ""
        raise UserError(
            f"A {model.config.method.name} model does not predict its label from concepts, so there is nothing to "
            f"correct or explain. Train cem or sequential{alternative}."
        )


def save_answer_model(answer_model: AnswerModel, model: TrainedModel, run: PathLike) -> None:
    """Write an answer model to a run's folder.

    Args:
        answer_model: What to write.
        model: The model that it belongs to. The file keeps a checksum of that model's weights.
        run: The run's folder.
    """
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "model": tensors_checksum(model.predictor.state_dict()),
        "settings": answer_model.settings.model_dump_json(),
    }
    tensors = answer_model.state_dict() | as_tensors(None, answer_model.track_record)
    save_tensors(to_location(run) / FILE_NAME, tensors, metadata)


def stored_answer_model(model: TrainedModel, run: PathLike) -> AnswerModel | None:
    """Return the answer model in the folder `run`, or None if there is none.

    Raises:
        UserError: If the file is damaged, is from a later release, or does not belong to `model`.
    """
    if not (path := to_location(run) / FILE_NAME).is_file():
        return None
    remedy = f"Remove it, and `cbm intervene {run}` writes it again."
    try:
        tensors, metadata = load_with_metadata(path)
        if (version := int(metadata["format_version"])) > FORMAT_VERSION:
            raise UserError(f"{path} is from a later release of cbm-tram. Upgrade to read it.")
        if metadata["model"] != tensors_checksum(model.predictor.state_dict()):
            raise UserError(f"{path} was fitted for another model. {remedy}")
        answer_model = AnswerModel(model.schema, AnswerSettings.model_validate(json.loads(metadata["settings"])))
        tables, _, answer_model.track_record = split_tensors(tensors)
        answer_model.load_state_dict(tables)
    except Damaged as damage:
        raise Damaged(f"{damage} {remedy}") from None
    except (KeyError, ValueError, RuntimeError):
        raise Damaged(f"{path} is not a model of answers. {remedy}") from None
    return upgrade_answer_model(answer_model, model.schema) if version == 1 else answer_model


def upgrade_answer_model(answer_model: AnswerModel, schema: Schema) -> AnswerModel:
    """Return an answer model of format 1 with a limit on how far it trusts people.

    In format 1, an answer model that was not fitted on people took them to be perfect. This upgrade builds models,
    so it cannot lie in `cbm_core.migrations`, which the config imports.
    """
    settings = answer_model.settings
    if settings.is_of_people:
        return answer_model
    if settings.route == "concepts":
        cautious = answer_model_without_data(schema)
        cautious.update(**settings.model_dump(include={"temperature", "concept_temperature", "costs", "sure"}))
        return cautious
    weight = min(settings.weight, cautious_weight(schema) / 2)  # its likelihoods are about twice as steep as people's
    if weight:
        lowest = answer_model.log_likelihood.amax(1, keepdim=True) - math.log(STRONGEST_OLD_ANSWER) / weight
        answer_model.log_likelihood.clamp_(min=lowest)
    answer_model.update(weight=weight, rows=0)
    return answer_model


def has_answer_model(model: TrainedModel, run: PathLike | None) -> bool:
    """Return whether `load_answer_model` can give an answer model for `model`, whose folder is `run`."""
    has_file = run is not None and (to_location(run) / FILE_NAME).is_file()
    return isinstance(model.predictor, Correctable) or (takes_evidence(model) and has_file)


def load_answer_model(model: TrainedModel, run: PathLike | None) -> AnswerModel:
    """Return the answer model in the folder `run`. If there is none and `model` is a bottleneck, return a cautious one.

    Raises:
        UserError: If the model cannot take evidence, or has neither a bottleneck nor a stored answer model.
    """
    check_use(model, "evidence")
    if run is not None and (answer_model := stored_answer_model(model, run)) is not None:
        return answer_model
    if not isinstance(model.predictor, Correctable):
        raise UserError(f"{run} has no model of how people answer. `cbm intervene {run}` writes one.")
    return answer_model_without_data(model.schema)


def weak_answer_model_warning(answer_model: AnswerModel, run: PathLike | None) -> str | None:
    """Return a warning about `run` if its `answer_model` gives answers little or no weight, and otherwise None."""
    if not answer_model.settings.rows:
        return (
            f"{run or 'The model'} has no answer model of this release, so answers are given little weight. "
            f"`cbm intervene {run or 'RUN'}` writes one."
        )
    if not answer_model.settings.weight:
        return f"Answers change nothing in {run}, since those that it was fitted on did not help on val."
    return None
