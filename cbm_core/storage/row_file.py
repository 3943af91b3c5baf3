"""A table of numbers that is too large for the memory, in a temporary file."""

import math
import mmap
import os
import tempfile

import torch
from torch import Tensor

from cbm_core.errors import UserError


class RowFile:
    """A float32 table of this `shape`, whose rows are written and read by their positions.

    The file has no name, so it goes when this object does, or when the process is killed.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        size = 4 * math.prod(shape)
        with tempfile.TemporaryFile() as file:
            try:
                os.posix_fallocate(file.fileno(), 0, size)  # or a full disk would kill the process in a later write
            except OSError as error:
                raise UserError(
                    f"The predictions need {size / 1e9:.1f} GB in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with more room."
                ) from None
            self._mapping = mmap.mmap(file.fileno(), size)
        self._table = torch.frombuffer(self._mapping, dtype=torch.float32).view(shape)

    def __setitem__(self, positions: Tensor, rows: Tensor) -> None:
        """Write the `rows` at the (n,) `positions`."""
        self._table[positions] = rows
        self._mapping.madvise(mmap.MADV_DONTNEED)  # gives the pages back. The file keeps their content

    def __getitem__(self, positions: Tensor) -> Tensor:
        """Return the rows at the (n,) `positions`."""
        rows = self._table[positions]
        self._mapping.madvise(mmap.MADV_DONTNEED)
        return rows
