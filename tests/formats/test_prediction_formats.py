"""Unfinished predictions. predictions-v1/ holds one part of a CSV file, with two rows."""

import shutil
from pathlib import Path

import pyarrow as pa
import pytest

from cbm_core.errors import UserError
from cbm_core.events import ignore_event
from cbm_jobs.prediction.result_files import ResultFile, StoredParts
from cbm_jobs.prediction.tally import Tally


def test_stored_parts_keep_their_settings_and_are_joined(tmp_path):
    file = ResultFile(shutil.copytree(Path(__file__).with_name("predictions-v1"), tmp_path / "old") / "a.csv")
    with pytest.raises(UserError, match="differ in: the model"), file.opened({"the model": "other"}, ignore_event):
        pass
    columns = pa.schema([("image", pa.string()), ("label", pa.string())])
    with file.opened({"the model": "0123"}, ignore_event):
        file.join(StoredParts(columns, list(file.parts_folder.glob("*.part")), Tally()), ignore_event)
    assert file.path.read_text() == "image,label\n0.png,red\n1.png,blue\n"
