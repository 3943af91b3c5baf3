"""What `predict` says of one image."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cbm_core.answers.answer_model import Answers
from cbm_core.answers.concept_values import as_given, by_name
from cbm_core.answers.uses import Evidence
from cbm_core.inference.explanations import counts_as, explain, explain_evidence
from cbm_core.inference.forward import Seen, conclude, see
from cbm_core.models.bottleneck import Correctable
from cbm_core.models.concepts import ConceptLayout
from cbm_core.saved.model import SavedModel

Result = dict[str, Any]


class Said(NamedTuple):
    """What one person says of one image."""

    answers: Answers
    is_asked: Tensor  # (1, k), also where they could not tell
    annotator: str | None = None
    is_what_if: bool = False  # then it overrides the concepts, even where the reader takes evidence


class Reader:
    """Turns batches of images into results. With `evidence` it weighs answers, and without it they override."""

    def __init__(self, model: SavedModel, evidence: Evidence | None, lists_answers: bool, maps: bool) -> None:
        self.model, self.evidence, self.lists_answers = model, evidence, lists_answers
        self.predictor, self.concepts = model.predictor, model.schema.concepts
        self.model_labelled = model.schema.model_labelled
        self.layout = ConceptLayout(self.concepts) if self.predictor.predicts_concepts else None
        self.has_heads_on_cpu = isinstance(self.predictor, Correctable) or evidence is not None or maps

    def read(self, pixels: Tensor) -> Iterator[Callable[[Said, bool], Result]]:
        """For each image, its result as a function of the answers, and of whether to explain it."""
        seen = see(self.predictor, pixels, self.has_heads_on_cpu)
        for position in range(len(pixels)):
            yield partial(self._result, seen.image(position))

    def _result(self, seen: Seen, said: Said, explains: bool) -> Result:
        answers, evidence = said.answers, None if said.is_what_if else self.evidence
        result = self._prediction(seen, answers, evidence)
        if self.model_labelled and ("concepts" in result or evidence):
            result["model_labelled"] = self.model_labelled
        if not answers.codes.isnan().all():
            result["uncorrected"] = self._prediction(seen, Answers(torch.full_like(answers.codes, torch.nan)), evidence)
        if self.lists_answers or evidence:
            result["answers"] = as_given(answers.codes[0].tolist(), self.concepts)
        if evidence:
            result["ask_next"] = evidence.next_question(seen.view(self.predictor), answers, said.is_asked)
            if "probabilities" in result:
                result["sure_enough"] = result["probabilities"][result["label"]] >= evidence.model.settings.sure
        if explains:
            result |= self._explanation(seen, said, evidence, result.get("ask_next"))
        return result

    def _prediction(self, seen: Seen, answers: Answers, evidence: Evidence | None) -> Result:
        label, units = conclude(self.predictor, self.layout, seen, answers, evidence.model if evidence else None)
        result = {} if label is None else _label(self.model, label[0])
        if units is not None and self.layout:
            result["concepts"] = by_name(units[0].tolist(), self.concepts, self.layout)
        return result

    def _explanation(self, seen: Seen, said: Said, evidence: Evidence | None, next_group: str | None) -> Result:
        predictor, schema, state, codes = self.predictor, self.model.schema, seen.state, said.answers.codes
        result: Result = {}
        if evidence:
            view = seen.view(predictor)
            result["contributions"] = explain_evidence(evidence.model, predictor, schema, view, said.answers)
        if not isinstance(predictor, Correctable) or state is None:
            return result
        if evidence:
            sureness = evidence.model.belief_in(
                state.logits, evidence.model.values(predictor.layout.likeliest(state.logits))
            )
            members = [position for position, concept in enumerate(self.concepts) if concept.group == next_group]
            result["check_next"] = self.concepts[members[int(sureness[0, members].argmin())]].name if members else None
        else:
            result |= explain(predictor, schema, state, codes, skipped=said.is_asked)._asdict()
        return result | {"counts_as": counts_as(predictor, schema, state, None if evidence else codes)}


def _label(model: SavedModel, output: Tensor) -> Result:
    if model.schema.label.is_real:
        return {"label": output.item()}
    classes, probabilities = model.schema.label.classes, output.double().softmax(0)
    ranked = {
        classes[n]: p
        for p, n in zip(*(x.tolist() for x in probabilities.sort(stable=True, descending=True)), strict=True)
    }
    return {"label": next(iter(ranked)), "probabilities": ranked}
