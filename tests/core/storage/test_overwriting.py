from functools import partial

import pytest

from cbm_core import UserError
from cbm_core.storage.files import file_checksum
from cbm_core.storage.overwriting import check_replaceable, has_checksum, has_mark, is_replaceable


def test_only_an_absent_empty_or_marked_file_may_be_replaced(tmp_path):
    path = tmp_path / "report.html"
    is_a_report = partial(has_mark, mark=b"made by cbm")
    assert is_replaceable(path, is_a_report)
    for content in (b"", b"<!-- made by cbm -->"):
        path.write_bytes(content)
        check_replaceable(path, "a report", is_a_report)
    path.write_bytes(b"My notes. " * 200 + b"made by cbm")
    with pytest.raises(UserError, match=r"report\.html exists, and is not a report"):
        check_replaceable(path, "a report", is_a_report)
    with pytest.raises(UserError, match="is a folder"):
        check_replaceable(tmp_path, "a report", is_a_report)


def test_an_edit_changes_the_checksum(tmp_path):
    path = tmp_path / "audit.csv"
    path.write_text("as written")
    checksums = [file_checksum(path)]
    assert has_checksum(path, checksums)
    path.write_text("edited")
    assert not has_checksum(path, checksums)
