"""The one way to predict. A loaded model, `cbm predict`, `cbm serve` and the MLflow model all call `InferenceEngine`.

So they give the same probabilities for the same query. An engine with an answer model also names the next question.
The server and the MLflow model have one if the run does. The others have one only when they take answers as evidence.
"""

import copy
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cbm_core.answers.answer_file import TrainedModel
from cbm_core.answers.answer_model import AnswerModel, ConceptAnswers
from cbm_core.answers.concept_values import decode_values, encode_values, values_as_dict
from cbm_core.answers.evidence import UseName, create_evidence
from cbm_core.confidence.familiarity import Familiarity
from cbm_core.confidence.promise import Promise, TrackRecord, find_promise
from cbm_core.config import Precision
from cbm_core.errors import UserError
from cbm_core.inference.explanations import Contributions, concept_degrees, evidence_contributions, explain
from cbm_core.inference.forward import NetworkOutput, apply_concept_values, run_network
from cbm_core.inference.results import ImageResult, LabelAndConcepts, Spot
from cbm_core.models.bottleneck import ConceptState, Correctable
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.encoder import Encoder
from cbm_core.models.label_kinds import label_probabilities
from cbm_core.models.method import Predictor
from cbm_core.padding import pad_on_gpu
from cbm_core.storage.files import Location

NO_PROMISE_FOR_OVERRIDES = "--min-accuracy does not apply to overrides, which ask what if. Add --use evidence."


class ModelInput(NamedTuple):
    """One image, resized for a model."""

    pixels: NDArray[Any]  # float32 (3, size, size), from 0 to 1, or the vector that a model of embeddings takes
    view: tuple[float, float, float, float]  # where that square lies in the image, as `view_in_image` gives it


class LoadedModel(TrainedModel, Protocol):
    """The parts of a `SavedModel` that predicting needs. `SavedModel` imports this folder, so it cannot be named."""

    @property
    def folder(self) -> Location | None:
        """Where the model was loaded from."""

    @property
    def device(self) -> torch.device:
        """Where the encoder is."""

    @property
    def inference_precision(self) -> Precision:
        """The floating-point type in which the backbone predicts on that device."""

    @property
    def answer_model(self) -> AnswerModel:
        """How far to believe people's answers."""

    @property
    def familiarity(self) -> Familiarity | None:
        """What its training images look like."""

    @property
    def track_record(self) -> TrackRecord | None:
        """How sure it was of the val images, and whether it was right."""

    @property
    def thresholds(self) -> dict[str, float]:
        """For each finding, the probability from which it is called present."""

    def prepare_image(self, image: Any, name: str) -> ModelInput:
        """Read and resize `image`. An error calls it `name`."""


class Query(NamedTuple):
    """What a caller says about one image, and wants to know about it."""

    answers: ConceptAnswers  # one row
    is_asked: Tensor  # (1, concepts) true where there is a value, or the answer "can't tell"
    use: UseName | None  # how the values count. None means that there are none, and the caller has chosen no use
    explain: bool = False
    promise: Promise | None = None  # with one, the model abstains unless it is sure enough to keep it


class BatchResult(NamedTuple):
    """The results for many images, with the numbers of the classes and the concepts in arrays."""

    results: list[ImageResult]  # with at most `label`, `unfamiliar`, `unfamiliarity`, `parts` and `abstains`
    probabilities: NDArray[np.float64] | None  # (images, classes), in the order of the schema
    concepts: NDArray[np.float64] | None  # (images, units) probabilities, and real values in their own units


def stacked_pixels(inputs: Sequence[ModelInput]) -> Tensor:
    """Return the pixels of the `inputs` as (images, 3, size, size)."""
    return torch.from_numpy(np.stack([image.pixels for image in inputs]))


def promise_for(model: LoadedModel, accuracy: float, answer_model: AnswerModel | None = None) -> Promise:
    """Return the rule by which a model meets an accuracy.

    Args:
        model: The model.
        accuracy: The share of its answers that must be right.
        answer_model: With one, the model asks people until it is sure enough. Otherwise it has only the image.

    Raises:
        UserError: If the model cannot promise that.
    """
    if not (model.schema.label.classes and model.predictor.predicts_label):
        raise UserError("--min-accuracy needs a model that predicts one class for an image.")
    if answer_model is not None:
        if answer_model.track_record is None:
            raise UserError(
                "A promise with people's answers needs real answers about val images. Give those to "
                "`cbm intervene RUN --answers TABLE` first."
            )
        return find_promise(answer_model.track_record, accuracy)
    if model.track_record is None and model.config.revisions:
        raise UserError(
            "The revised model cannot promise an accuracy. That needs a val split with images of every class, also "
            "of any that was added. Pack such data, and train again."
        )
    if model.track_record is None:
        raise UserError(
            "The model has no record on val, so it cannot promise an accuracy. Train it again without retrain=true, "
            "on data with a val split. `cbm pack --val-fraction 0.2` draws one."
        )
    return find_promise(model.track_record, accuracy)


class InferenceEngine:
    """Turns images and queries into results, for one model."""

    def __init__(self, model: LoadedModel, answer_model: AnswerModel | None = None) -> None:
        """Prepare to predict on the device where the encoder of `model` is. The model itself is not changed.

        With an `answer_model`, the engine can take answers as evidence, and it names the next question.
        """
        self.schema = model.schema
        self.device = model.device
        # Answers and explanations run the heads many times on single rows, which is work for a CPU.
        self._heads_on_cpu = isinstance(model.predictor, Correctable) or answer_model is not None
        heads_device = torch.device("cpu") if self._heads_on_cpu else self.device
        self.predictor = _with_precision_and_heads(model.predictor, model.inference_precision, heads_device)
        self.evidence = None if answer_model is None else create_evidence(answer_model, self.predictor, self.schema)
        self._layout = ConceptLayout(self.schema.concepts) if self.predictor.predicts_concepts else None
        self._model_labelled = self.schema.model_labelled
        self._thresholds = list(model.thresholds.values())
        # In float64, so that the score does not depend on the other images of a batch.
        self._familiarity = model.familiarity and copy.deepcopy(model.familiarity).double()
        self._promise = lru_cache(16)(partial(promise_for, model))

    @property
    def knows_familiarity(self) -> bool:
        """Whether its results say if an image is unfamiliar."""
        return self._familiarity is not None

    @property
    def parts(self) -> tuple[str, ...]:
        """The parts whose spots its results have."""
        return self.schema.parts if self.predictor.encoder.config.parts else ()

    def create_query(
        self, values: Any, use: UseName | None, explain: bool = False, min_accuracy: float | None = None
    ) -> Query:
        """Encode one image's values of concepts as a query.

        Args:
            values: A dict or a Series by the name of a concept or a group, or None.
            use: Whether the values are "evidence" or an "override". It may be None if there are no values.
            explain: Whether the result should have an explanation.
            min_accuracy: The accuracy to promise, if any.

        Raises:
            UserError: If the model does not have one of the names or values, or cannot promise that accuracy.
        """
        codes, is_asked = encode_values(values_as_dict(values), self.schema.concepts)
        query = Query(ConceptAnswers(codes), is_asked, use, explain)
        if min_accuracy is None:
            return query
        if use == "override" and is_asked.any():
            raise UserError(NO_PROMISE_FOR_OVERRIDES)
        return query._replace(promise=self._promise(min_accuracy, self._answer_model_for(query)))

    def predict(
        self, inputs: Sequence[ModelInput], queries: Sequence[Query], full_batch: int | None = None
    ) -> list[ImageResult]:
        """Return the result for each of the prepared images `inputs`, which have one of the `queries` each.

        `run_network` explains `full_batch`.
        """
        output = self.run_network(inputs, full_batch)
        return [self.answer_query(output.for_image(position), query) for position, query in enumerate(queries)]

    @torch.no_grad()
    def run_network(self, inputs: Sequence[ModelInput], full_batch: int | None = None) -> NetworkOutput:
        """Return on the CPU the network's output for the `inputs`. Any spots are fractions of the whole images.

        This is the costly step. Any number of queries can then be answered from one output. On a GPU the batch is
        padded to one of a few sizes, but not beyond `full_batch`.
        """
        pixels = pad_on_gpu(stacked_pixels(inputs).to(self.device), full_batch)
        output = run_network(self.predictor, pixels, self._familiarity, self._heads_on_cpu).first_on_cpu(len(inputs))
        if output.spots is None:
            return output
        corner, size = torch.tensor([image.view for image in inputs])[:, None].chunk(2, 2)
        position = (corner + size * output.spots[:, :, :2]).clamp(0, 1)
        return output._replace(spots=torch.cat([position, output.spots[:, :, 2:]], 2))

    @torch.no_grad()
    def answer_query(self, output: NetworkOutput, query: Query, list_answers: bool = False) -> ImageResult:
        """Return the result for one image.

        Args:
            output: The image's part of what `run_network` returned.
            query: The values of concepts, and how they count.
            list_answers: Whether the result has the key `answers` even if the values are not evidence.
        """
        answer_model = self._answer_model_for(query)  # weighs the answers
        # Chooses the next question, also where the query has no use.
        evidence = None if query.use == "override" else self.evidence
        result = cast(ImageResult, self._label_and_concepts(output, query.answers, answer_model))
        if output.unfamiliarity is not None:
            result["unfamiliar"] = output.unfamiliarity.item() > 0
            result["unfamiliarity"] = output.unfamiliarity.item()
        if output.spots is not None:
            result["parts"] = self._spots_by_part(output.spots[0])
            if "concepts" in result:
                result["read_at"] = {concept.name: concept.part for concept in self.schema.concepts if concept.part}
        if self._model_labelled and ("concepts" in result or evidence):
            result["model_labelled"] = self._model_labelled
        if not query.answers.codes.isnan().all():
            no_answers = ConceptAnswers(torch.full_like(query.answers.codes, torch.nan))
            result["uncorrected"] = self._label_and_concepts(output, no_answers, answer_model)
        if list_answers or evidence:
            result["answers"] = decode_values(query.answers.codes[0].tolist(), self.schema.concepts)
        if evidence:
            prior = output.as_prior(self.predictor)
            result["ask_next"] = evidence.next_question(prior, query.answers, query.is_asked)
            if self.schema.label.classes:
                # This is always judged by the calibrated probability, as `cbm intervene` judges it.
                logits = evidence.model.posterior_label(self.predictor, prior, query.answers)
                top_probability = logits.double().softmax(1).max().item()
                is_sure = top_probability >= evidence.model.settings.sure
                result["sure_enough"] = is_sure and not result.get("unfamiliar")
        if query.explain:
            self._add_explanation(result, output, query)
        if query.promise:
            top_probability = max(result["probabilities"].values())
            _keep_promise(result, query.promise, top_probability, self._count_questions(query.is_asked))
        return result

    @torch.no_grad()
    def answer_batch(self, output: NetworkOutput, query: Query) -> BatchResult:
        """Answer one `query` for all images of an `output` at once, with the same numbers as `answer_query`.

        The query must want no explanation, and its values must not be evidence.
        """
        assert not query.explain
        assert query.use != "evidence"
        label, units = apply_concept_values(self.predictor, self._layout, output, query.answers, None)
        columns: dict[str, list[Any]] = {}
        probabilities = concepts = None
        if label is not None and self.schema.label.is_real:
            columns["label"] = label.tolist()
        elif label is not None:
            probabilities = label_probabilities(self.schema.label, label.double()).numpy()
            columns["label"] = list(map(self._label_for, probabilities))
        if units is not None:
            of_unit = [concept for concept in self.schema.concepts for _ in range(concept.width)]
            concepts = units.double().numpy() * [concept.std for concept in of_unit]
            concepts += [concept.mean for concept in of_unit]
        if output.unfamiliarity is not None:
            columns["unfamiliar"] = (output.unfamiliarity > 0).tolist()
            columns["unfamiliarity"] = output.unfamiliarity.tolist()
        if output.spots is not None:
            columns["parts"] = list(map(self._spots_by_part, output.spots))
        results = [cast(ImageResult, {key: columns[key][row] for key in columns}) for row in range(output.images)]
        if query.promise and probabilities is not None:
            questions = self._count_questions(query.is_asked)
            for result, top_probability in zip(results, probabilities.max(1).tolist(), strict=True):
                _keep_promise(result, query.promise, top_probability, questions)
        return BatchResult(results, probabilities, concepts)

    def _spots_by_part(self, spots: Tensor) -> dict[str, Spot]:
        """Return the value of the key `parts` for one image's (parts, 3) `spots`."""
        return {
            part: Spot(visible=p > 0.5, probability=p, x=x if p > 0.5 else None, y=y if p > 0.5 else None)
            for part, (x, y, p) in zip(self.schema.parts, spots.tolist(), strict=True)
        }

    def _count_questions(self, is_asked: Tensor) -> int:
        """Return how many groups of concepts were asked about."""
        asked = zip(self.schema.concepts, is_asked[0].tolist(), strict=True)
        return len({concept.group for concept, was_asked in asked if was_asked})

    def _answer_model_for(self, query: Query) -> AnswerModel | None:
        """Return the answer model if the query's values are evidence, and otherwise None."""
        if query.use != "evidence":
            return None
        assert self.evidence is not None
        return self.evidence.model

    def _label_and_concepts(
        self, output: NetworkOutput, answers: ConceptAnswers, answer_model: AnswerModel | None
    ) -> LabelAndConcepts:
        """Apply the answers to one image's output, and give names to the classes and the concepts."""
        label, units = apply_concept_values(self.predictor, self._layout, output, answers, answer_model)
        prediction: LabelAndConcepts = {}
        if label is not None and self.schema.label.is_real:
            prediction["label"] = label.item()
        elif label is not None:
            probabilities = label_probabilities(self.schema.label, label[0].double())
            prediction["label"] = self._label_for(probabilities.numpy())
            by_name = zip(self.schema.label.names, probabilities.tolist(), strict=True)
            prediction["probabilities"] = dict(sorted(by_name, key=lambda pair: -pair[1]))
        if units is not None and self._layout:
            prediction["concepts"] = self._concepts_by_name(units[0].tolist(), self._layout)
        return prediction

    def _label_for(self, probabilities: NDArray[np.float64]) -> str | list[str]:
        """Return the likeliest class, or the findings whose `probabilities` reach their thresholds."""
        label = self.schema.label
        if label.findings:
            return [label.findings[position] for position in np.flatnonzero(probabilities >= self._thresholds)]
        return label.classes[probabilities.argmax()]

    def _concepts_by_name(self, units: list[float], layout: ConceptLayout) -> dict[str, Any]:
        """Return the value of the key `concepts` for one image's bottleneck `units`."""
        concepts: dict[str, Any] = {}
        for concept, span in zip(self.schema.concepts, layout.units, strict=True):
            if concept.kind == "categorical":
                concepts[concept.name] = dict(zip(concept.categories, units[span], strict=True))
            else:
                concepts[concept.name] = units[span.start] * concept.std + concept.mean
        return concepts

    def _add_explanation(self, result: ImageResult, output: NetworkOutput, query: Query) -> None:
        """Add to `result` those of `contributions`, `check_next` and `counts_as` that the model can give."""
        predictor = self.predictor
        answer_model = self._answer_model_for(query)

        def add_contributions(contributions: Contributions) -> None:
            if self.schema.label.findings:
                result["finding_contributions"] = dict(zip(self.schema.label.findings, contributions, strict=True))
            else:
                (result["contributions"],) = contributions

        if answer_model is not None:
            prior = output.as_prior(predictor)
            add_contributions(evidence_contributions(answer_model, predictor, self.schema, prior, query.answers))
        elif "ask_next" in result:
            result["contributions"] = {}  # without a bottleneck, only answers contribute
        if not isinstance(predictor, Correctable) or (state := output.state) is None:
            return
        overrides = query.answers.codes if answer_model is None else None
        if overrides is not None:
            explanation = explain(predictor, self.schema, state, overrides, skipped=query.is_asked)
            add_contributions(explanation.by_score)
            result["check_next"] = explanation.check_next
        if "ask_next" in result:
            result["check_next"] = self._least_certain_concept(state, result["ask_next"])
        result["counts_as"] = concept_degrees(predictor, self.schema, state, overrides)

    def _least_certain_concept(self, state: ConceptState, group: str | None) -> str | None:
        """Return the concept of `group` whose likeliest value has the lowest probability, or None for no group."""
        if group is None:
            return None
        assert self.evidence is not None
        answer_model = self.evidence.model
        likeliest = answer_model.value_indices(answer_model.layout.likeliest(state.logits))
        certainty = answer_model.probability_of(state.logits, likeliest)
        members = [position for position, concept in enumerate(self.schema.concepts) if concept.group == group]
        return self.schema.concepts[members[int(certainty[0, members].argmin())]].name


def _keep_promise(result: ImageResult, promise: Promise, top_probability: float, questions: int) -> None:
    """Add `abstains` to `result`, and take its label away unless the `promise` covers it after these `questions`."""
    is_sure = top_probability >= promise.threshold and questions <= promise.most_questions
    result["abstains"] = not is_sure or result.get("unfamiliar", False)
    if "sure_enough" in result:
        result["sure_enough"] = not result["abstains"]
    if not promise.most_questions and "ask_next" in result:  # this promise covers no answer
        result["ask_next"] = None
    if result["abstains"]:
        result["label"] = None


def _with_precision_and_heads(predictor: Predictor, precision: Precision, heads_device: torch.device) -> Predictor:
    """Return `predictor` if it already has this precision and its heads on this device, and otherwise a copy that has.

    The copy shares all weights that need not move, so it is cheap. The user's `model.predictor` stays as it is.
    """
    encoder = predictor.encoder
    in_encoder = {*encoder.parameters(), *encoder.buffers()}
    head_tensors = [tensor for tensor in (*predictor.parameters(), *predictor.buffers()) if tensor not in in_encoder]
    if encoder.precision == precision and all(tensor.device == heads_device for tensor in head_tensors):
        return predictor
    replacements: dict[int, Any] = {id(tensor): tensor.detach().to(heads_device) for tensor in head_tensors}
    replacements[id(encoder)] = copy.copy(encoder)
    adapted = copy.deepcopy(predictor, replacements)
    for module in adapted.modules():
        if isinstance(module, Encoder):
            module.precision = precision
    return adapted
