"""A saved model as ONNX or a PyTorch program, which run without this package."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from cbm_core.answers.answer_model import AnswerModel, Answers
from cbm_core.inference.forward import conclude, see
from cbm_core.models.bottleneck import Correctable
from cbm_core.models.concepts import ConceptLayout
from cbm_core.saved.model import SavedModel
from cbm_core.schema import unit_names

Format = Literal["onnx", "pt2"]
FORMAT_VERSION = 2


class Portable(nn.Module):
    """Pixels from 0 to 1 in, and probabilities and real values in their own units out."""

    unit_mean: Tensor
    unit_std: Tensor

    def __init__(self, model: SavedModel, answers: AnswerModel | None = None) -> None:
        super().__init__()
        self.predictor, self.is_real, self.answers = model.predictor, model.schema.label.is_real, answers
        self.concepts = model.schema.concepts if model.predictor.predicts_concepts or answers else ()
        self.inputs = ["image", *(["corrections"] if isinstance(model.predictor, Correctable) or answers else [])]
        self.outputs = ["value" if self.is_real else "probabilities"] if model.predictor.predicts_label else []
        if self.concepts:
            self.outputs += ["concepts"] * model.predictor.predicts_concepts
            self.layout = ConceptLayout(self.concepts)
            units = [concept for concept in self.concepts for _ in range(concept.width)]
            self.register_buffer("unit_mean", torch.tensor([concept.mean for concept in units]))
            self.register_buffer("unit_std", torch.tensor([concept.std for concept in units]))

    def forward(self, image: Tensor, corrections: Tensor | None = None) -> tuple[Tensor, ...]:
        codes = image.new_empty(0)
        if corrections is not None:
            first = self.layout.first_unit
            codes = (corrections - self.unit_mean[first]) / self.unit_std[first]
        layout = self.layout if self.concepts else None
        label, units = conclude(self.predictor, layout, see(self.predictor, image), Answers(codes), self.answers)
        outputs = [] if label is None else [label if self.is_real else label.softmax(1)]
        return (*outputs, units * self.unit_std + self.unit_mean) if units is not None else tuple(outputs)


def write_portable(model: SavedModel, kind: Format, path: Path, answers: AnswerModel | None = None) -> dict[str, Any]:
    """Returns the description that goes beside the file."""
    portable, size = Portable(model, answers).eval().requires_grad_(False), model.config.image_size
    examples = (torch.rand(3, 3, size, size), torch.full((3, len(portable.concepts)), torch.nan))[
        : len(portable.inputs)
    ]
    with _quiet():
        program = torch.export.export(portable, examples, dynamic_shapes=[{0: Dim.DYNAMIC}] * len(examples))
        if kind == "pt2":
            _save_program(program, path)
        else:
            _save_onnx(program, portable, path)
    return _description(model, portable, kind)


def _save_program(program: ExportedProgram, path: Path) -> None:
    program.example_inputs = None
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # it names this machine's folders
    torch.export.save(program, content := io.BytesIO())  # its own writer aborts the process after a failed write
    path.write_bytes(content.getbuffer())


def _save_onnx(program: ExportedProgram, portable: Portable, path: Path) -> None:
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
    """An input with an initializer has a default: here one row of NaN. Any one row serves the whole batch."""
    from onnx import helper, numpy_helper

    for node in graph.node:
        node.input[:] = ["corrections_by_image" if name == "corrections" else name for name in node.input]
    graph.input[1].type.tensor_type.shape.dim[0].dim_param = "batch_or_one"
    constants = {"corrections": np.full((1, count), np.nan, np.float32), "concept_count": np.array([count], np.int64)}
    graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items())
    spreading = [
        helper.make_node("Shape", ["image"], ["image_count"], end=1),
        helper.make_node("Concat", ["image_count", "concept_count"], ["corrections_shape"], axis=0),
        helper.make_node("Expand", ["corrections", "corrections_shape"], ["corrections_by_image"]),
    ]
    for position, node in enumerate(spreading):
        graph.node.insert(position, node)


def _description(model: SavedModel, portable: Portable, kind: Format) -> dict[str, Any]:
    size = model.config.image_size
    effect = (
        "Each is a person's answer, and is weighed against the image."
        if portable.answers
        else "Each replaces its concept."
    )
    meanings = {
        "image": f"float32 (batch, 3, {size}, {size}): RGB from 0 to 1. The model normalises it.",
        "corrections": (
            f"float32 (batch, {len(portable.concepts)}), in the order of `concepts`: 0 or 1, a category's position, or "
            f'a real value in its own units. NaN is no answer, or "can\'t tell". {effect}'
            + (" Optional." if kind == "onnx" else "")
        ),
        "probabilities": "float32 (batch, classes), in the order of `classes`",
        "value": "float32 (batch,), in the label's own units",
        "concepts": "float32 (batch, units), in the order of `concept_units`: probabilities, and real values",
    }
    return {
        "format_version": FORMAT_VERSION,
        "format": kind,
        **({"use": "evidence", "sure": portable.answers.settings.sure} if portable.answers else {}),
        **({"use": "override"} if "corrections" in portable.inputs and not portable.answers else {}),
        "inputs": {name: meanings[name] for name in portable.inputs},
        "outputs": {name: meanings[name] for name in portable.outputs},
        "pixels": {
            "scale": "Divide 8-bit pixels by 255, and 16-bit pixels by 65,535. Repeat a grey channel three times.",
            "trained_on_bits": model.bit_depth,
        },
        "resizing": _resizing(model),
        "label": model.schema.label.name,
        "classes": list(model.schema.label.classes),
        "concepts": [
            c.model_dump(mode="json", include={"name", "kind", "group", "categories", "labelled_by"})
            for c in portable.concepts
        ],
        "concept_units": unit_names(portable.concepts),
    }


def _resizing(model: SavedModel) -> dict[str, Any]:
    """How a program must fit an image to the model's square."""
    size, fraction = model.config.image_size, model.config.crop_fraction
    if fraction is None:
        rule = "scale the longer side with antialiasing, and centre the result on a square of its own mean colour"
        sizes = {"longer_side": size, "square": size}
    else:
        rule = "scale the shorter side with antialiasing, and take the centre square"
        sizes = {"shorter_side": int(size / fraction), "centre_crop": size}
    return {
        "rule": f"Apply the EXIF orientation, {rule}.",
        "transparency": "ignored"
        if model.image_reading == "raw"
        else "on white, or on black if all that shows is white",
        "interpolation": "bicubic",
        **sizes,
    }


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of their own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
