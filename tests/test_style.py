"""Rules of the source that no linter checks."""

import ast
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ["cbm_core", "data_shards/cbm_shards", "distributed/cbm_distributed", "jobs/cbm_jobs"]


@pytest.fixture(scope="module")
def modules():
    return {path: ast.parse(path.read_bytes()) for package in PACKAGES for path in (ROOT / package).rglob("*.py")}


def test_no_two_classes_share_a_name(modules):
    names = Counter(node.name for tree in modules.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_nothing_is_named_own(modules):
    """The word says whose a thing is, and not what it is."""
    found = {
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path, tree in modules.items()
        for node in ast.walk(tree)
        if "own" in (getattr(node, field, None) for field in ("id", "arg", "attr", "name"))
    }
    assert found == set()
