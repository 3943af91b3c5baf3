import sys

import pytest

from cbm_shards.format.arrow_buffers import arrow_reader


@pytest.mark.parametrize("content", [b"", b"PAR1 and more"])
def test_the_reader_keeps_no_reference_to_pythons_bytes(content):
    before = sys.getrefcount(content)
    reader = arrow_reader(content)
    after = sys.getrefcount(content)
    assert after == before
    assert reader.read() == content
