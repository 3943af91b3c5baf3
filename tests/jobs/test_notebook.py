"""The example notebook in a real kernel, and then a plug-in that is defined in a cell, on Ray's workers."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import plugin_files

NOTEBOOK = Path(__file__).parents[2] / "examples/correcting_a_prediction.ipynb"
ON_WORKERS = """
settings = {"backbone.name": "given", "augment": "noise", "image_size": 32, "epochs": 1, "select": "misses"}
settings |= {"optimizer.name": "sgd"}
cbm.register_backbone("given", lab_net())
two = cbm_jobs.train("lab", "data", "two", settings, workers=2, cpus_per_worker=1, gpus_per_worker=0)
one = cbm_jobs.train("lab", "data", "one", settings, gpus_per_worker=0)
assert abs(two["test"]["nll"] - one["test"]["nll"]) < 1e-4, (two, one)
assert len({path.name for path in Path().glob("*/stages/lab-*")}) == 1
assert len(cbm_core.load_model("two")(frame["path"][:3]).labels) == 3
"""


@pytest.mark.full
def test_from_a_data_frame_to_a_corrected_prediction(tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    last = notebook.cells[-1]
    notebook.cells += [nbformat.v4.new_code_cell(source) for source in (plugin_files.ALL_KINDS, ON_WORKERS)]
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    said = "".join(output.get("text", "") for output in last.outputs)
    truth, before, after = re.fullmatch(r"Truth: (.*)\. Before: (.*)\. With .*: (.*)\.\n", said).groups()
    assert before != truth == after
