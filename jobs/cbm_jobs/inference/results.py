"""What `predict` says of one image."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cbm_core.evaluation.corrections import as_given, by_name
from cbm_core.evaluation.explanations import explain as explain_one
from cbm_core.evaluation.explanations import explain_evidence
from cbm_core.evaluation.uses import Evidence
from cbm_core.models.answers import Answers, View
from cbm_core.models.bottleneck import ConceptState, Correctable
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.method import Prediction
from cbm_core.saved.model import SavedModel

Result = dict[str, Any]


class Said(NamedTuple):
    """What one person says of one image."""

    answers: Answers
    is_asked: Tensor  # (1, k), also where they could not tell
    annotator: str | None = None


class Reader:
    def __init__(self, model: SavedModel, evidence: Evidence | None, lists_answers: bool, maps: bool) -> None:
        self.model, self.evidence, self.lists_answers = model, evidence, lists_answers
        self.predictor, self.concepts = model.predictor, model.schema.concepts
        self.model_labelled = model.schema.model_labelled
        self.layout = ConceptLayout(self.concepts) if self.predictor.predicts_concepts else None
        self.has_heads_on_cpu = isinstance(self.predictor, Correctable) or evidence is not None or maps

    def read(self, pixels: Tensor) -> Iterator[Callable[[Said, bool], Result]]:
        """For each image, its result as a function of the answers, and of whether to explain it."""
        predictor, state = self.predictor, None
        if isinstance(predictor, Correctable):
            state = predictor.concepts(predictor.encoder(pixels).cpu())
            labels, logits = Prediction(None, state.logits)
        elif self.has_heads_on_cpu:
            labels, logits = predictor.from_features(predictor.encoder(pixels).cpu())
        else:
            labels, logits = predictor(pixels)
        for n in range(len(pixels)):
            label, units, embeddings = (
                None if own is None else own[n, None].cpu() for own in (labels, logits, state and state.embeddings)
            )
            yield partial(self._result, label, None if units is None else ConceptState(units, embeddings))

    def _result(self, output: Tensor | None, state: ConceptState | None, said: Said, explains: bool) -> Result:
        predictor, answers, evidence = self.predictor, said.answers, self.evidence
        bottleneck = state if isinstance(predictor, Correctable) else None

        @cache
        def view() -> View:
            own = predictor.label(state) if isinstance(predictor, Correctable) and state else output
            assert own is not None
            return View(own, bottleneck)

        def under(answers: Answers) -> Result:
            label, units = output, self.layout.probabilities(state.logits) if self.layout and state else None
            if evidence:
                label = evidence.model.label(predictor, view(), answers)
                units = evidence.model.concepts(state.logits, answers) if state else None
            elif isinstance(predictor, Correctable) and state:
                label, units = (
                    predictor.label(state, answers.codes),
                    predictor.probabilities(state.logits, answers.codes),
                )
            result = {} if label is None else _label(self.model, label[0])
            if units is not None and self.layout:
                result["concepts"] = by_name(units[0].tolist(), self.concepts, self.layout)
            return result

        result = under(answers)
        if self.model_labelled and ("concepts" in result or evidence):
            result["model_labelled"] = self.model_labelled
        if not answers.codes.isnan().all():
            result["uncorrected"] = under(Answers(torch.full_like(answers.codes, torch.nan)))
        if self.lists_answers:
            result["answers"] = as_given(answers.codes[0].tolist(), self.concepts)
        if evidence:
            result["ask_next"] = evidence.next_question(view(), answers, said.is_asked)
            if "probabilities" in result:
                result["sure_enough"] = result["probabilities"][result["label"]] >= evidence.model.settings.sure
            if explains:
                result["contributions"] = explain_evidence(
                    evidence.model, predictor, self.model.schema, view(), answers
                )
        elif explains and isinstance(predictor, Correctable) and state:
            result |= explain_one(predictor, self.model.schema, state, answers.codes)._asdict()
        return result


def _label(model: SavedModel, output: Tensor) -> Result:
    if model.schema.label.is_real:
        return {"label": output.item()}
    classes, probabilities = model.schema.label.classes, output.double().softmax(0)
    ranked = {
        classes[n]: p
        for p, n in zip(*(x.tolist() for x in probabilities.sort(stable=True, descending=True)), strict=True)
    }
    return {"label": next(iter(ranked)), "probabilities": ranked}
