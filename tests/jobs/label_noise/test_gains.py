"""ELR and reweighting give a better model from noisy labels, by about as much as was measured.

The data is generated: each class has a pattern, which each image shows through much random variation. A simulated
annotator gives a wrong class to 40% of the training images, and the test labels are right.
"""

from statistics import fmean

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import cbm_jobs
import toy

pytestmark = pytest.mark.full

CLASSES = 4
TRAIN_IMAGES = 600
TEST_IMAGES = 600
WRONG_SHARE = 0.4
SEEDS = (0, 1, 2)
# Over these seeds, the mean gains in test accuracy were 0.22 for ELR and 0.26 for reweighting, from a baseline of 0.67.
# Half of either gain is below this limit.
LEAST_GAIN = 0.16
MOST_GAIN_OF_CONTROL = 0.05
# The dense layer is wide enough, and trains long enough, to memorise wrong labels.
SETTINGS = {
    **toy.FP32,
    "backbone.frozen": True,
    "backbone.dense": 256,
    "epochs": 40,
    "batch_size": 100,
    "optimizer.lr": 0.01,
    "select": "last",
    "checkpoint_seconds": 600,
}


def pack_noisy_data(folder, seed):
    """Generate the images and their labels in `folder`, and return the packed data set."""
    random = np.random.default_rng(seed)
    patterns = random.normal(size=(CLASSES, 4, 4, 3))
    rows = []
    for number in range(TRAIN_IMAGES + TEST_IMAGES):
        label = number % CLASSES
        pixels = 128 + 35 * patterns[label] + 25 * random.normal(size=(4, 4, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8).repeat(4, 0).repeat(4, 1)).save(folder / f"{number}.png")
        split = "train" if number < TRAIN_IMAGES else "test"
        if split == "train" and random.random() < WRONG_SHARE:
            label = (label + random.integers(1, CLASSES)) % CLASSES
        rows.append({"image": f"{number}.png", "label": f"class {label}", "split": split})
    roles = {"image": "image", "label": "label", "split": "split"}
    cbm_jobs.pack_table(pd.DataFrame(rows), folder / "data", root=folder, val_fraction=0, **roles, quiet=True)
    return folder / "data"


class Experiment:
    """One noisy data set, with a baseline that was trained on it."""

    def __init__(self, folder, seed):
        self.folder = folder
        self.seed = seed
        self.data = pack_noisy_data(folder, seed)
        self.baseline_accuracy = self._accuracy("baseline", "baseline", self.data, {})

    def _accuracy(self, name, method, data, settings):
        config = toy.config(method, {**SETTINGS, "seed": self.seed, **settings})
        return toy.train_here(config, data, self.folder / name, store=self.folder / "stages")["test"]["accuracy"]

    def gain_of_elr(self, name, settings):
        """Return the test accuracy of ELR with these settings, minus the baseline's."""
        return self._accuracy(name, "elr", self.data, settings) - self.baseline_accuracy

    def audit(self):
        """Return the table of an audit of the training labels."""
        cbm_jobs.audit(self.folder / "baseline", self.folder / "audit.csv", data=self.data, quiet=True)
        return pd.read_csv(self.folder / "audit.csv")

    def gain_of_reweighting(self, name, audit):
        """Return the test accuracy after reweighting by the table `audit`, minus the baseline's."""
        audit.to_csv(table := self.folder / f"{name}.csv", index=False)
        cbm_jobs.clean(self.data, layer := self.folder / f"{name}-data", audit=table, quiet=True)
        return self._accuracy(name, "baseline", layer, {}) - self.baseline_accuracy


@pytest.fixture(scope="module")
def experiments(tmp_path_factory):
    return [Experiment(tmp_path_factory.mktemp("gains"), seed) for seed in SEEDS]


def test_elr_beats_the_baseline_and_does_not_without_its_penalty(experiments):
    gains = [experiment.gain_of_elr("elr", {}) for experiment in experiments]
    controls = [experiment.gain_of_elr("no-penalty", {"method.elr_weight": 0}) for experiment in experiments]
    assert fmean(gains) > LEAST_GAIN
    assert fmean(controls) < MOST_GAIN_OF_CONTROL


def test_reweighting_by_an_audit_beats_the_baseline_and_does_not_with_shuffled_scores(experiments):
    gains, controls = [], []
    for experiment in experiments:
        audit = experiment.audit()
        shuffled = audit.assign(score=audit["score"].sample(frac=1, random_state=experiment.seed).to_numpy())
        gains.append(experiment.gain_of_reweighting("reweighted", audit))
        controls.append(experiment.gain_of_reweighting("shuffled", shuffled))
    assert fmean(gains) > LEAST_GAIN
    assert fmean(controls) < MOST_GAIN_OF_CONTROL
