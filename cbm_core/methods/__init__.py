"""The built-in methods, one in each module.

A module's name is its method's name, with underscores for hyphens. Saved models store that name, so it cannot change.
Each module sets `METHOD` to its class. The first line of that class's docstring goes into the manual's table of
methods.

The formulas use these symbols:

    x, y   an image, and its label in one annotation row
    φ      the image's features, from the encoder
    a      the row's privileged information, as a vector
    L      the label's loss: cross-entropy (CE), or squared error for a real label
    L_j    the loss of concept j, of k concepts
"""

from typing import Any

from cbm_core.models.method import Method
from cbm_core.plugins.registry import find_method


def method_type(name: str) -> type[Method[Any]]:
    """Return the class of the built-in or plug-in method called `name`. Raises UserError if there is none."""
    found: type[Method[Any]] = find_method(name)
    return found
