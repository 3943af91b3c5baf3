"""The two steps of a prediction, on tensors: run the network on the images, then apply the values of concepts.

`InferenceEngine` calls them, and the exports trace them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cbm_core.answers.answer_model import AnswerModel, ConceptAnswers, PriorPrediction
from cbm_core.confidence.familiarity import Familiarity
from cbm_core.models.bottleneck import ConceptState, Correctable
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.method import Prediction, Predictor
from cbm_core.parts.encoder import PartEncoder


class NetworkOutput(NamedTuple):
    """What a model predicts from a batch of images alone. An output that it does not have is None."""

    label: Tensor | None  # (images, classes) logits, or (images,) real values
    concept_logits: Tensor | None  # (images, units)
    embeddings: Tensor | None = None  # of the concepts, in a concept embedding model
    unfamiliarity: Tensor | None = None  # (images,) above 0 for an image that is unlike the training images
    spots: Tensor | None = None  # (images, parts, 3) x and y from 0 to 1, and the probability of being visible

    @property
    def images(self) -> int:
        """The number of images."""
        return len(next(part for part in self if part is not None))

    @property
    def state(self) -> ConceptState | None:
        """The predicted concepts, in the form that a label head takes."""
        return None if self.concept_logits is None else ConceptState(self.concept_logits, self.embeddings)

    def for_image(self, position: int) -> "NetworkOutput":
        """Return the output for the image at `position`, as a batch of one."""
        return NetworkOutput(*(None if part is None else part[position, None] for part in self))

    @staticmethod
    def joined(outputs: Sequence["NetworkOutput"]) -> "NetworkOutput":
        """Return the `outputs` of several batches as that of one."""
        return NetworkOutput(*(None if parts[0] is None else torch.cat(parts) for parts in zip(*outputs, strict=True)))

    def first_on_cpu(self, count: int) -> "NetworkOutput":
        """Return the output for the first `count` images, on the CPU."""
        return NetworkOutput(*(None if part is None else part[:count].cpu() for part in self))

    def as_prior(self, predictor: Predictor) -> PriorPrediction:
        """Return this output of `predictor` in the form that an answer model takes."""
        assert self.label is not None
        return PriorPrediction(self.label, self.state if isinstance(predictor, Correctable) else None)


class FinalOutput(NamedTuple):
    """A prediction after the given values of concepts. An output that the model does not have is None."""

    label: Tensor | None  # (images, classes) logits, or (images,) real values
    units: Tensor | None  # (images, units) the concepts' probabilities, and the z-scores of real concepts


def features_and_prediction(predictor: Predictor, image: Tensor) -> tuple[Tensor, Prediction]:
    """Return the backbone's whole output for `image`, which is pixels or stored features, and the prediction."""
    features = image if image.ndim == 2 else predictor.encoder.backbone_output(image)
    reads_only_features = type(predictor).forward is Predictor.forward
    return features, predictor(features if reads_only_features else image)


def run_network(
    predictor: Predictor, pixels: Tensor, familiarity: Familiarity | None = None, heads_on_cpu: bool = False
) -> NetworkOutput:
    """Run a model on a batch of images.

    Args:
        predictor: The model.
        pixels: (images, 3, size, size) from 0 to 1, on the encoder's device.
        familiarity: What the model's training images look like, if it knows. It may be on any device.
        heads_on_cpu: Whether the layers after the encoder are on the CPU, wherever the encoder is.

    Returns:
        The logits of the label and of the concepts, how unfamiliar each image is, and where any parts are in `pixels`.
    """
    if heads_on_cpu or isinstance(predictor, Correctable):
        backbone_output = predictor.encoder.backbone_output(pixels)
        features = predictor.encoder(backbone_output)
        output = _run_heads(predictor, features.cpu() if heads_on_cpu else features)
    else:
        backbone_output, prediction = features_and_prediction(predictor, pixels)
        output = NetworkOutput(*prediction)
    if isinstance(encoder := predictor.encoder, PartEncoder):
        output = output._replace(spots=encoder.spots(backbone_output))
        backbone_output = backbone_output[:, : encoder.object_width]
    return output._replace(unfamiliarity=familiarity(backbone_output)) if familiarity else output


def _run_heads(predictor: Predictor, features: Tensor) -> NetworkOutput:
    """Run the layers after the encoder on its output, `features`."""
    if not isinstance(predictor, Correctable):
        return NetworkOutput(*predictor.with_logit_factor(predictor.from_features(features)))
    state = predictor.concepts(features)
    return NetworkOutput(predictor.label(state), state.logits, state.embeddings)


def apply_concept_values(
    predictor: Predictor,
    layout: ConceptLayout | None,
    output: NetworkOutput,
    answers: ConceptAnswers,
    answer_model: AnswerModel | None,
) -> FinalOutput:
    """Combine the network's output with given values of concepts.

    Args:
        predictor: The model.
        layout: The layout of its concepts, or None if it predicts none.
        output: What `run_network` returned.
        answers: A row of values for each image, with NaN where there is none.
        answer_model: With one, the values are evidence. With None, they override the predicted concepts.

    Returns:
        The label's logits or real values, and the concepts' probabilities.
    """
    state = output.state
    if answer_model is not None:
        label = answer_model.posterior_label(predictor, output.as_prior(predictor), answers)
        return FinalOutput(label, None if state is None else answer_model.posterior_concepts(state.logits, answers))
    if isinstance(predictor, Correctable) and state is not None:
        return FinalOutput(predictor.label(state, answers.codes), predictor.probabilities(state.logits, answers.codes))
    return FinalOutput(output.label, None if state is None or layout is None else layout.probabilities(state.logits))
