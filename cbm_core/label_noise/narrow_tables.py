"""The softmax for tables with many rows and few columns, such as the two values of a concept.

On a CPU, PyTorch is twenty times faster if the rows lie in the last dimension.
"""

from torch import Tensor

NARROW = 8  # up to so many columns


def softmax(table: Tensor) -> Tensor:
    """Return the softmax of each row of `table`."""
    return table.T.softmax(0).T.contiguous() if table.shape[1] <= NARROW else table.softmax(1)


def log_softmax(table: Tensor) -> Tensor:
    """Return the logarithm of the softmax of each row of `table`."""
    return table.T.log_softmax(0).T.contiguous() if table.shape[1] <= NARROW else table.log_softmax(1)
