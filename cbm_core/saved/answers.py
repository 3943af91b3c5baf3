"""A run's `answers.safetensors`: how people answer, as fitted for that run's model."""

import json
import warnings

from cbm_core.errors import Damaged, UserError, check_choice
from cbm_core.evaluation.uses import USES
from cbm_core.models.answers import AnswerModel, AnswerSettings
from cbm_core.models.bottleneck import Correctable
from cbm_core.models.method import Predictor
from cbm_core.saved.model import SavedModel
from cbm_core.storage.files import PathLike, locate
from cbm_core.storage.tensor_files import load_with_metadata, save_tensors, tensors_checksum

FORMAT_VERSION = 1
FILE = "answers.safetensors"


def check_use(model: SavedModel, use: str) -> None:
    """That the model can take answers in this way."""
    check_choice("--use", use, USES)
    name, is_correctable = model.config.method.name, isinstance(model.predictor, Correctable)
    has_one_encoder = type(model.predictor).forward is Predictor.forward
    has_classes = model.predictor.predicts_label and not model.schema.label.is_real
    takes_evidence = is_correctable or (has_one_encoder and has_classes and bool(model.schema.concepts))
    if not (is_correctable if use == "override" else takes_evidence):
        raise UserError(
            f"A {name} model does not predict its label from concepts, so there is nothing to correct or explain. "
            f"Train cem or sequential{', or take answers with --use evidence' if takes_evidence else ''}."
        )


def save_answer_model(answers: AnswerModel, model: SavedModel, run: PathLike) -> None:
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "model": tensors_checksum(model.predictor.state_dict()),
        "settings": answers.settings.model_dump_json(),
    }
    save_tensors(locate(run) / FILE, answers.state_dict(), metadata)


def stored_answer_model(model: SavedModel, run: PathLike) -> AnswerModel | None:
    if not (path := locate(run) / FILE).is_file():
        return None
    mending = f"Remove it, and fit it again with `cbm intervene {run} --use evidence`."
    try:
        tensors, metadata = load_with_metadata(path)
        if int(metadata["format_version"]) > FORMAT_VERSION:
            raise UserError(f"{path} is from a later release of cbm-tram. Upgrade to read it.")
        if metadata["model"] != tensors_checksum(model.predictor.state_dict()):
            raise UserError(f"{path} was fitted for another model. {mending}")
        answers = AnswerModel(model.schema, AnswerSettings.model_validate(json.loads(metadata["settings"])))
        answers.load_state_dict(tensors)
    except Damaged as damage:
        raise Damaged(f"{damage} {mending}") from None
    except (KeyError, ValueError, RuntimeError):
        raise Damaged(f"{path} is not a model of answers. {mending}") from None
    return answers


def load_answer_model(model: SavedModel, run: PathLike) -> AnswerModel:
    if (answers := stored_answer_model(model, run)) is None:
        raise UserError(
            f"{run} has no model of how people answer. Fit one with `cbm intervene {run} --use evidence`, "
            "and with --answers if you have some."
        )
    if not answers.settings.weight:
        warnings.warn(f"As evidence, answers change nothing in {run}, since they did not help on val.", stacklevel=1)
    return answers
