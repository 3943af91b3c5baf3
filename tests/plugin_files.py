"""Plug-ins for the tests, in the two forms that researchers have: a single file, and an installed package."""

import subprocess
import sys
from pathlib import Path

FOCAL = Path(__file__).parents[1] / "examples/focal.py"
ALL_KINDS = """
import numpy as np
import torch
from torch import nn

import cbm_core as cbm


class LabConfig(cbm.MethodConfig):
    concept_weight: float = 1.0


class Sigmoids(cbm.Correctable):
    def __init__(self, encoder, schema):
        super().__init__(encoder, schema)
        self.concept_head = nn.Linear(encoder.width, self.layout.width)
        self.head = cbm.LabelHead(self.layout.width, schema.label)

    def concepts(self, features):
        return cbm.ConceptState(self.concept_head(features))

    def head_inputs(self, state, truth):
        predicted = self.layout.probabilities(state.logits)
        return predicted if truth is None else torch.where(truth.isnan(), predicted, truth)


@cbm.register_method("lab")
class LabMethod(cbm.Method):
    Config = LabConfig
    needs_concepts = True

    def __init__(self, config, schema, encoder):
        super().__init__(config, schema, encoder)
        self.label = schema.label
        self.predictor = Sigmoids(encoder, schema)
        self.concept_loss = cbm.ConceptLoss(schema.concepts, "none")

    def forward(self, batch):
        label, logits = map(batch.per_row, self.predictor(batch.image))
        concept = cbm.Loss(self.concept_loss(logits, batch), self.config.concept_weight)
        return {"label": cbm.Loss(cbm.label_loss(self.label, label, batch)), "concept": concept}


@cbm.register_backbone("lab-net", mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25))
def lab_net():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


@cbm.register_augmentation("noise")
def noise(image, rng, strength=5):
    return (image + rng.normal(0, strength, image.shape)).clip(0, 255).astype(np.uint8)


@cbm.register_metric("misses", higher_is_better=False)
def misses(prediction, truth):
    return (prediction.label.argmax(1) != truth.label).sum()
"""
SETTINGS = {"backbone.name": "lab-net", "augment": "crop-noise:8", "select": "misses", "optimizer.lr": 0.02}
PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "lab-methods"
version = "1"

[project.entry-points."cbm_tram.plugins"]
lab = "lab_methods.lab"
"""


def write_plugin_file(folder, source=ALL_KINDS):
    """Write `source` to a plug-in file in `folder`, and return its path."""
    (path := folder / "lab.py").write_text(source)
    return path


def install_plugin_package(folder, source=ALL_KINDS):
    """Build and install the package with pip, and return the folder to put on the path."""
    (package := folder / "project/lab_methods").mkdir(parents=True)
    (package / "__init__.py").touch()
    write_plugin_file(package, source)
    (package.parent / "pyproject.toml").write_text(PROJECT)
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, package.parent], check=True, capture_output=True)
    return folder / "site"
