"""Features as a bucket stores them. features-v1/ holds the numbers 0 to 9, as five images' features in two parts."""

import shutil
from pathlib import Path

import pytest

from cbm_core.errors import Damaged, UserError
from cbm_core.storage.feature_files import FinishedFeatures
from cbm_core.storage.files import read_json

STAGE = Path(__file__).with_name("features-v1")
RESULT = read_json(STAGE / "stage.json")["result"]


def test_features_in_parts_open_whole():
    assert FinishedFeatures(STAGE, (5, 2), RESULT).read().tolist() == [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]]


def test_a_newer_version_and_a_missing_part_are_refused(tmp_path):
    with pytest.raises(UserError, match="Upgrade cbm-tram"):
        FinishedFeatures(STAGE, (5, 2), {**RESULT, "format_version": 99}).read()
    max(shutil.copytree(STAGE, tmp_path / "stage").glob("parts/*")).unlink()
    with pytest.raises(Damaged, match=r"000000003-000000005\.safetensors is missing"):
        FinishedFeatures(tmp_path / "stage", (5, 2), RESULT).read()
