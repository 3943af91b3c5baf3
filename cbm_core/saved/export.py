"""Writes a saved model as ONNX or as a PyTorch program. Both run without this package, and compute in fp32."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from cbm_core.answers.answer_model import AnswerModel, ConceptAnswers
from cbm_core.confidence.promise import Promise
from cbm_core.inference.forward import apply_concept_values, run_network
from cbm_core.models.bottleneck import Correctable
from cbm_core.models.concepts import ConceptLayout, group_positions
from cbm_core.models.label_kinds import label_probabilities
from cbm_core.saved.model import SavedModel
from cbm_core.schema import unit_names

Format = Literal["onnx", "pt2"]
FORMAT_VERSION = 4


class ExportDescription(TypedDict):
    """How to feed an exported model and to read its outputs. It is also written beside the model, as JSON."""

    format_version: int  # The version of this description.
    format: Format  # "onnx" or "pt2".
    use: NotRequired[str]  # Whether the input `corrections` is "evidence" or an "override", if the model has it.
    sure: NotRequired[float]  # With evidence: the probability at which to stop asking.
    promise: NotRequired[str]  # With a promised accuracy: the promise, in words.
    most_questions: NotRequired[int]  # With evidence and a promise: it abstains if more groups were asked about.
    inputs: dict[str, str]  # The shape and meaning of each input.
    outputs: dict[str, str]  # The shape and meaning of each output.
    pixels: NotRequired[dict[str, Any]]  # How to scale 8-bit and 16-bit pixels, and the bits of the training images.
    resizing: NotRequired[dict[str, Any]]  # How to fit an image to the model's square.
    features: NotRequired[list[str]]  # For a model of embeddings, in place of those two: their columns in the table.
    label: str  # The label's name.
    classes: list[str]  # The classes, in the order of the output `probabilities`.
    findings: NotRequired[dict[str, float]]  # Each finding's threshold, in the order of the output `probabilities`.
    concepts: list[dict[str, Any]]  # Each concept's name, kind, group and categories, in the order of `corrections`.
    concept_units: list[str]  # The names of the columns of the output `concepts`.
    parts: NotRequired[list[str]]  # For a model with parts: their names, in the order of the output `spots`.
    checksum: NotRequired[str]  # The SHA-256 of the model's file.


class PortableModel(nn.Module):
    """The module that is exported. It takes pixels from 0 to 1, and gives probabilities and unscaled real values."""

    unit_mean: Tensor
    unit_std: Tensor
    thresholds: Tensor
    is_in_group: Tensor  # (k, groups) 1 where the concept belongs to the group, and otherwise 0

    def __init__(
        self, model: SavedModel, answer_model: AnswerModel | None = None, promise: Promise | None = None
    ) -> None:
        """`export_model` explains the arguments."""
        super().__init__()
        predictor = model.predictor
        self.predictor = predictor
        self.answers = answer_model
        self.familiarity = model.familiarity
        self.promise = promise
        self.label = model.schema.label
        self.concepts = model.schema.concepts if predictor.predicts_concepts or answer_model else ()
        self.inputs = ["features" if model.schema.embedding else "image"]
        if answer_model or (isinstance(predictor, Correctable) and not promise):  # no promise covers an override
            self.inputs.append("corrections")
        self.outputs = []
        if predictor.predicts_label:
            self.outputs.append("value" if self.label.is_real else "probabilities")
        if predictor.predicts_label and self.label.findings:
            self.outputs.append("present")
            self.register_buffer("thresholds", torch.tensor(list(model.thresholds.values())))
        if self.concepts:
            if predictor.predicts_concepts:
                self.outputs.append("concepts")
            self.layout = ConceptLayout(self.concepts)
            concept_of_unit = [concept for concept in self.concepts for _ in range(concept.width)]
            self.register_buffer("unit_mean", torch.tensor([concept.mean for concept in concept_of_unit]))
            self.register_buffer("unit_std", torch.tensor([concept.std for concept in concept_of_unit]))
        if model.config.backbone.parts:
            self.outputs.append("spots")
        if self.familiarity:
            self.outputs.append("unfamiliar")
        if promise:
            self.outputs.append("abstains")
        if promise and answer_model:
            self.register_buffer("is_in_group", nn.functional.one_hot(group_positions(self.concepts)[1]).float())

    def forward(self, image: Tensor, corrections: Tensor | None = None) -> tuple[Tensor, ...]:
        """Return the tensors named in `self.outputs`, for (batch, 3, size, size) images and (batch, k) corrections."""
        codes = image.new_full((1, len(self.concepts)), torch.nan)
        if corrections is not None:
            first_unit = self.layout.first_unit
            codes = (corrections - self.unit_mean[first_unit]) / self.unit_std[first_unit]
            codes = codes.masked_fill(corrections.isinf(), torch.nan)  # "can't tell"
        layout = self.layout if self.concepts else None
        network_output = run_network(self.predictor, image, self.familiarity)
        label, units = apply_concept_values(self.predictor, layout, network_output, ConceptAnswers(codes), self.answers)
        outputs = []
        if label is not None:
            outputs.append(label if self.label.is_real else label_probabilities(self.label, label))
        if "present" in self.outputs:
            outputs.append(outputs[0] >= self.thresholds)
        if units is not None:
            outputs.append(units * self.unit_std + self.unit_mean)
        if network_output.spots is not None:
            outputs.append(network_output.spots)
        if network_output.unfamiliarity is not None:
            outputs.append(network_output.unfamiliarity > 0)
        if self.promise:
            is_unsure = outputs[0].amax(1) < self.promise.threshold
            if corrections is not None:
                is_asked = (~corrections.isnan()).float() @ self.is_in_group > 0
                is_unsure = is_unsure | (is_asked.sum(1) > self.promise.most_questions)
            outputs.append(is_unsure | outputs[-1] if self.familiarity else is_unsure)
        return tuple(outputs)


def export_model(
    model: SavedModel,
    file_format: Format,
    path: Path,
    answer_model: AnswerModel | None = None,
    promise: Promise | None = None,
) -> ExportDescription:
    """Write a model to a file that takes any batch size.

    Args:
        model: The model, on the CPU.
        file_format: "onnx" or "pt2".
        path: The file to write.
        answer_model: With one, the input `corrections` is evidence. Without one, it overrides the concepts.
        promise: With one, the model has the output `abstains`.

    Returns:
        The description that belongs beside the file, without its checksum.
    """
    portable = PortableModel(model, answer_model, promise).eval().requires_grad_(False)
    size = model.config.image_size
    embedding = model.schema.embedding
    examples = [torch.rand(3, embedding.width) if embedding else torch.rand(3, 3, size, size)]
    if "corrections" in portable.inputs:
        examples.append(torch.full((3, len(portable.concepts)), torch.nan))
    with _without_warnings():
        program = torch.export.export(portable, tuple(examples), dynamic_shapes=[{0: Dim.DYNAMIC}] * len(examples))
        if file_format == "pt2":
            _save_program(program, path)
        else:
            _save_onnx(program, portable, path)
    return _describe(model, portable, file_format)


def _save_program(program: ExportedProgram, path: Path) -> None:
    """Write a PyTorch program, without its example inputs, without paths of this machine, and for any device."""
    program.example_inputs = None
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            _forget_device(module)
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)  # it names this machine's folders
    content = io.BytesIO()  # PyTorch's file writer would abort the process after a failed write
    torch.export.save(program, content)
    path.write_bytes(content.getbuffer())


def _forget_device(module: torch.fx.GraphModule) -> None:
    """Remove the CPU from the conversions of a traced graph, so that the program runs wherever its weights are.

    PyTorch traces `tensor.float()` with an assertion that the tensor is on the CPU, and `tensor.to(other)` as a copy to
    the CPU. A tensor that is made from nothing, as by `arange`, keeps its device. `move_to_device_pass` changes that.
    """
    aten = torch.ops.aten
    for node in list(module.graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:
            module.graph.erase_node(node)
        elif node.target is aten.to.device:
            tensor, _, *others = node.args
            node.target = aten.to.dtype
            node.args = (tensor, *others)
        elif "device" in node.kwargs and node.args and _is_tensor(node.args[0]):  # it takes that tensor's device
            node.kwargs = {key: value for key, value in node.kwargs.items() if key != "device"}
    module.recompile()


def _is_tensor(argument: object) -> bool:
    return isinstance(argument, torch.fx.Node) and isinstance(argument.meta.get("val"), Tensor)


def _save_onnx(program: ExportedProgram, portable: PortableModel, path: Path) -> None:
    """Convert a PyTorch program to ONNX and write it, without paths of this machine."""
    import onnx

    exported = torch.onnx.export(program, input_names=portable.inputs, output_names=portable.outputs, verbose=False)
    assert exported is not None
    model = exported.model_proto
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    for node in model.graph.node:
        del node.metadata_props[:]  # they name this machine's folders
    if "corrections" in portable.inputs:
        _make_corrections_optional(model.graph, len(portable.concepts))
    onnx.checker.check_model(model)
    path.write_bytes(model.SerializeToString())


def _make_corrections_optional(graph: Any, count: int) -> None:
    """Give the input `corrections` a default of one row of `count` NaNs, and let any one row serve the whole batch."""
    from onnx import helper, numpy_helper

    for node in graph.node:
        node.input[:] = ["corrections_by_image" if name == "corrections" else name for name in node.input]
    graph.input[1].type.tensor_type.shape.dim[0].dim_param = "batch_or_one"
    constants = {"corrections": np.full((1, count), np.nan, np.float32), "concept_count": np.array([count], np.int64)}
    graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items())
    expanding_nodes = [
        helper.make_node("Shape", [graph.input[0].name], ["image_count"], end=1),
        helper.make_node("Concat", ["image_count", "concept_count"], ["corrections_shape"], axis=0),
        helper.make_node("Expand", ["corrections", "corrections_shape"], ["corrections_by_image"]),
    ]
    for position, node in enumerate(expanding_nodes):
        graph.node.insert(position, node)


def _describe(model: SavedModel, portable: PortableModel, file_format: Format) -> ExportDescription:
    """Return the description of an exported model."""
    size = model.config.image_size
    if portable.answers:
        effect = "Each is a person's answer, and is weighed against the image."
    else:
        effect = "Each replaces its concept."
    if file_format == "onnx":
        effect += " Optional."
    kind = model.schema.label.kind_in_words
    meanings = {
        "image": f"float32 (batch, 3, {size}, {size}): RGB from 0 to 1. The model normalises it.",
        "features": f"float32 (batch, {model.predictor.encoder.backbone_width}): as they were packed",
        "corrections": (
            f"float32 (batch, {len(portable.concepts)}), in the order of `concepts`: 0 or 1, a category's position, or "
            f'a real value in its own units. NaN is no answer, and infinity is "can\'t tell". {effect}'
        ),
        "probabilities": f"float32 (batch, {kind}), in the order of `{kind}`",
        "present": "bool (batch, findings): the probability reaches the finding's threshold",
        "value": "float32 (batch,), in the label's own units",
        "concepts": "float32 (batch, units), in the order of `concept_units`: probabilities, and real values",
        "spots": (
            "float32 (batch, parts, 3), in the order of `parts`: x and y as fractions of the input's side, from the "
            "top left, and the probability that the part is visible"
        ),
        "unfamiliar": "bool (batch,): the image is unlike the training images, so trust no other output",
        "abstains": "bool (batch,): the model is too unsure for its promise, so use no label",
    }
    has_parts = model.config.backbone.parts
    fields = {"name", "kind", "group", "categories", "labelled_by"} | ({"part"} if has_parts else set())
    description: ExportDescription = {
        "format_version": FORMAT_VERSION,
        "format": file_format,
        "inputs": {name: meanings[name] for name in portable.inputs},
        "outputs": {name: meanings[name] for name in portable.outputs},
        "label": model.schema.label.name,
        "classes": list(model.schema.label.classes),
        "concepts": [concept.model_dump(mode="json", include=fields) for concept in portable.concepts],
        "concept_units": unit_names(portable.concepts),
    }
    if embedding := model.schema.embedding:
        description["features"] = list(embedding.columns)
    else:
        description["pixels"] = {
            "scale": "Divide 8-bit pixels by 255, and 16-bit pixels by 65,535. Repeat a grey channel three times.",
            "trained_on_bits": model.bit_depth,
        }
        description["resizing"] = _resizing_rule(model)
    if model.thresholds:
        description["findings"] = model.thresholds
    if has_parts:
        description["parts"] = list(model.schema.parts)
    if portable.answers:
        description["use"] = "evidence"
        description["sure"] = portable.promise.threshold if portable.promise else portable.answers.settings.sure
    elif "corrections" in portable.inputs:
        description["use"] = "override"
    if portable.promise:
        description["promise"] = portable.promise.sentence
    if portable.promise and portable.answers:
        description["most_questions"] = portable.promise.most_questions
    return description


def _resizing_rule(model: SavedModel) -> dict[str, Any]:
    """Return the description of how a program must fit an image to the model's square."""
    size = model.config.image_size
    fraction = model.config.crop_fraction
    ignores_transparency = model.image_reading == "raw"
    if fraction is None:
        rule = "scale the longer side with antialiasing, and centre the result on a square of its own mean colour"
        sizes = {"longer_side": size, "square": size}
    else:
        rule = "scale the shorter side with antialiasing, and take the centre square"
        sizes = {"shorter_side": int(size / fraction), "centre_crop": size}
    return {
        "rule": f"Apply the EXIF orientation, {rule}.",
        "transparency": "ignored" if ignores_transparency else "on white, or on black if all that shows is white",
        "interpolation": "bicubic",
        **sizes,
    }


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Hide warnings and log messages within this context, since those of the exporters are about their internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
