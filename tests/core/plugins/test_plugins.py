"""Plug-ins in one process. tests/integration/test_plugins.py takes them to workers and a cluster."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import cbm_core
import cbm_jobs
import plugin_files
import toy
from cbm_core import UserError, load_model, load_plugin
from cbm_core.plugins import loading, registry
from cbm_core.saved.model import create_method
from cbm_jobs.cluster.remote_command import remote_command
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset

pytestmark = pytest.mark.usefixtures("empty_registry")


def test_the_focal_example_is_short_and_follows_its_formula(data, batch):
    assert len(plugin_files.FOCAL.read_text().splitlines()) < 40
    load_plugin(plugin_files.FOCAL)
    method = create_method(toy.config("focal", {"method.gamma": 1.5}), Dataset(data).schema).eval()
    exponentials = np.exp(method.predictor(batch.image).label.detach().double().numpy())[batch.owner]
    p = (exponentials / exponentials.sum(1, keepdims=True))[np.arange(len(batch.label)), batch.label]
    assert method(batch)["label"].value.item() == pytest.approx(np.mean(-((1 - p) ** 1.5) * np.log(p)), rel=1e-5)


def test_all_four_kinds_train_and_the_model_says_which_plugin_it_needs(data, tmp_path, empty_registry):
    load_plugin(plugin_files.write_plugin_file(tmp_path))
    metrics = cbm_jobs.train("lab", data, tmp_path / "run", {**toy.SETTINGS, **plugin_files.SETTINGS}, quiet=True)
    assert metrics["test"]["misses"] == round(13 * (1 - metrics["test"]["accuracy"]))
    assert cbm_jobs.evaluate(tmp_path / "run", quiet=True) == pytest.approx(metrics["test"])
    points = [json.loads(line)["values"] for line in (tmp_path / "run/history.jsonl").read_text().splitlines()]
    assert metrics["val"]["misses"] == min(point["val_curve/misses"] for point in points if "val_curve/misses" in point)
    (result,) = cbm_jobs.predict(tmp_path / "run", data.parent / "source/test/0.jpg", {"is_red": 0}, explain=True)
    assert result["concepts"]["is_red"] == 0
    assert set(result["contributions"]) == {"is_red", "tone", "level"}

    empty_registry.clear()
    with pytest.raises(UserError, match=r"needs the plug-in that defines the method lab\. Pass --plugin lab\.py"):
        load_model(tmp_path / "run")
    assert not empty_registry
    (row,) = cbm_jobs.compare(tmp_path / "run", quiet=True)["rows"]
    assert row["metrics"]["misses"]["mean"] == metrics["test"]["misses"]


def test_changed_source_is_another_stage_and_a_moved_file_is_not(data, tmp_path):
    def stages_after(source, name):
        (tmp_path / name).mkdir()
        load_plugin(plugin_files.write_plugin_file(tmp_path / name, source))
        toy.train_here(toy.config("lab", {"epochs": 1}), data, tmp_path / name, store=tmp_path / "store")
        return len(list(tmp_path.glob("store/lab-*")))

    assert stages_after(plugin_files.ALL_KINDS, "first") == 1
    assert stages_after(plugin_files.ALL_KINDS.replace("\n", "\r\n"), "on windows") == 1
    assert stages_after(plugin_files.ALL_KINDS.replace('"none")', '"whole")'), "edited") == 2
    with pytest.warns(UserWarning, match="The code of the method lab has changed"):
        load_model(tmp_path / "first")


SCRIPT = """
import sys, cloudpickle, cbm_core
from cbm_core.config_parsing import build_config
label = sys.argv[2]
STRENGTH = {strength}
def helper(x): return x * STRENGTH in {{"a", "b", "c"}}
class Config(cbm_core.MethodConfig):
    gamma: float = {gamma}
@cbm_core.register_method("mine")
class Mine(cbm_core.Method):
    Config = Config
    def forward(self, batch): return helper(batch.label)
print(build_config({{"method.name": "mine"}}).plugin_checksums()["plugin.method.mine"])
"""


@pytest.mark.full
def test_a_scripts_checksum_follows_the_code_that_is_used():
    def checksum(unrelated, strength=1, gamma=1):
        command = [sys.executable, "-c", SCRIPT.format(strength=strength, gamma=gamma), "", unrelated]
        return subprocess.check_output(command)

    original = checksum("a")
    assert checksum("b") == original
    assert len({original, checksum("a", strength=2), checksum("a", gamma=2)}) == 3


def test_a_module_is_a_backbone_with_its_own_weights(data, tmp_path):
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    before = network[0].weight.clone()
    cbm_core.register_backbone("given", network)
    for name, frozen in (("frozen", True), ("tuned", False)):
        config = toy.config(settings={"backbone.name": "given", "backbone.frozen": frozen, "epochs": 1})
        toy.train_here(config, data, tmp_path / name)
        assert torch.equal(load_model(tmp_path / name).predictor.encoder.network[0].weight, before) == frozen
    assert torch.equal(network[0].weight, before)
    with pytest.raises(UserError, match="always starts from the weights that it was registered with"):
        toy.config(settings={"backbone.name": "given", "backbone.pretrained": False})


@pytest.mark.full
def test_an_augmentation_is_the_same_in_decoder_processes_which_have_no_copy_of_its_file(data, tmp_path):
    load_plugin(path := plugin_files.write_plugin_file(tmp_path))
    path.unlink()

    def pixels(augment="noise:30", epoch=0, **options):
        return torch.cat(
            [b.image for b in Loader(data, "val", image_size=16, augment=augment, **options).batches(epoch)]
        )

    on_threads = pixels(batch_size=3)
    with toy.decoding_in_processes():
        assert torch.equal(pixels(batch_size=11), on_threads)
    assert not torch.equal(pixels(epoch=1), on_threads)
    assert (on_threads.float() - pixels("none")).std() == pytest.approx(30, rel=0.15)


def test_a_broken_installed_plugin_fails_only_the_runs_that_need_it(tmp_path, monkeypatch):
    (tmp_path / "broken_plugin.py").write_text("import absent_library")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(loading, "installed_plugin_modules", lambda: ["broken_plugin"])
    monkeypatch.setattr(loading, "_failures", {})
    assert toy.config("joint").plugins() == []
    with pytest.raises(UserError, match=r"broken_plugin could not be loaded: .*absent_library.*line 1"):
        toy.config("mine")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(:", "SyntaxError"),
        ("\n1 / 0", r"ZeroDivisionError: division by zero \(.*lab.py, line 2\)"),
        ("import cbm_core\ncbm_core.register_method('joint')", "There is a built-in method named 'joint'"),
        ("import cbm_core\n@cbm_core.register_metric\ndef f(): ...", "Give the metric a name"),
        ("import cbm_core\ncbm_core.register_augmentation('cut-out')", "lower-case letters, digits and _"),
        ("import cbm_core\ncbm_core.register_method('f')(len)", "must be a subclass of cbm_core.Method"),
        (plugin_files.FOCAL.read_text(), "focal.py and lab.py both register the method 'focal'"),
    ],
    ids=range(7),
)
def test_mistakes_are_named(tmp_path, source, message):
    load_plugin(plugin_files.FOCAL)
    with pytest.raises(UserError, match=message):
        load_plugin(plugin_files.write_plugin_file(tmp_path, source))


def test_a_remote_command_takes_the_file_along():
    command = remote_command(
        ["train", "focal", f"--plugin={plugin_files.FOCAL}", "--data=s3://b/d", "--out=s3://b/o"], "/x"
    )
    command.check_counts()
    assert command.words[:3] == ["train", "/x/focal.yaml", "--plugin=/x/focal.py"]
    assert command.files["focal.py"] == plugin_files.FOCAL.read_text()
    assert [plugin.name for plugin in registry.plugins_for_workers()] == ["focal"]


def load_manuals_concept_method(folder, right="", wrong=""):
    """Load the manual's example of a concept method as a plug-in, with the text `right` replaced by `wrong`."""
    page = (Path(__file__).parents[3] / "docs/guides/plugins.md").read_text()
    (source,) = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "SoftBottleneck" in block]
    assert right in source
    load_plugin(plugin_files.write_plugin_file(folder, source.replace(right, wrong)))


def test_the_manuals_concept_method_takes_corrections(data, tmp_path):
    load_manuals_concept_method(tmp_path)
    assert "concept_error" in toy.train_here(toy.config("soft", {"epochs": 1}), data, tmp_path / "run")["test"]
    model = load_model(tmp_path / "run")
    image = np.zeros((8, 8, 3), np.uint8)
    absent, present = (model(image, {"is_red": value}).probabilities for value in (0, 1))
    assert not np.allclose(absent, present)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("predicted if truth is None else", "predicted if True else", "ignores `truth`"),
        ("predicted, truth)", "predicted, truth).cumsum(1)", "equally many inputs, in turn, from its own truth"),
        ("    def concepts(", "    predicts_concepts = False\n\n    def concepts(", "Set predicts_concepts = True"),
        ("Loss(self.concept_loss(concept_logits, batch))", "label.sum()", "must return a dict of Loss"),
        ("self.concept_loss(concept_logits, batch)", "label[:, 0]", "The loss concept of soft must be a tensor of one"),
        ("self.concept_loss(concept_logits, batch)", "batch.mean(label[:, :1])", "one value for each of the"),
    ],
)
def test_a_method_that_breaks_the_rules_gets_a_clear_error(data, tmp_path, right, wrong, message):
    load_manuals_concept_method(tmp_path, right, wrong)
    with pytest.raises(UserError, match=message):
        cbm_jobs.train("soft", data, tmp_path / "run", toy.SETTINGS, quiet=True)
