"""From pixels and values of concepts to a label. `load_model`, `predict`, the server and the exports all use this."""

from typing import NamedTuple

from torch import Tensor

from cbm_core.answers.answer_model import AnswerModel, Answers, View
from cbm_core.models.bottleneck import ConceptState, Correctable
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.method import Predictor


class Seen(NamedTuple):
    """What a model makes of a batch of images alone. An output that it does not have is None."""

    label: Tensor | None  # class logits, or real values
    concept_logits: Tensor | None
    embeddings: Tensor | None = None  # of the concepts, in a model that has those

    @property
    def state(self) -> ConceptState | None:
        return None if self.concept_logits is None else ConceptState(self.concept_logits, self.embeddings)

    def image(self, position: int) -> "Seen":
        """A batch of that one image, on the CPU."""
        return Seen(*(None if part is None else part[position, None].cpu() for part in self))

    def view(self, predictor: Predictor) -> View:
        assert self.label is not None
        return View(self.label, self.state if isinstance(predictor, Correctable) else None)


class Conclusion(NamedTuple):
    label: Tensor | None  # class logits, or real values
    units: Tensor | None  # the concepts' probabilities, and real concepts' z-scores


def see(predictor: Predictor, pixels: Tensor, heads_on_cpu: bool = False) -> Seen:
    """Run the model on images. With `heads_on_cpu`, only its encoder is on the pixels' device."""
    if not (heads_on_cpu or isinstance(predictor, Correctable)):
        return Seen(*predictor(pixels))
    features = predictor.encoder(pixels).cpu() if heads_on_cpu else predictor.encoder(pixels)
    if not isinstance(predictor, Correctable):
        return Seen(*predictor.from_features(features))
    state = predictor.concepts(features)
    return Seen(predictor.label(state), state.logits, state.embeddings)


def conclude(
    predictor: Predictor, layout: ConceptLayout | None, seen: Seen, given: Answers, answer_model: AnswerModel | None
) -> Conclusion:
    """Combine what the model saw with the `given` values of concepts.

    With an `answer_model` they are evidence, and without one they override the concepts. `layout` is that of the
    concepts, or None for a model that predicts none.
    """
    state = seen.state
    if answer_model is not None:
        label = answer_model.label(predictor, seen.view(predictor), given)
        return Conclusion(label, None if state is None else answer_model.concepts(state.logits, given))
    if isinstance(predictor, Correctable) and state is not None:
        return Conclusion(predictor.label(state, given.codes), predictor.probabilities(state.logits, given.codes))
    return Conclusion(seen.label, None if state is None or layout is None else layout.probabilities(state.logits))
