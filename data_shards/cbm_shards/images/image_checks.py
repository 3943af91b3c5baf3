"""Decode many image files on all cores, and give a reason for each one that cannot be used."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from cbm_core.errors import UserError
from cbm_core.images.validation import DecodedFile, decode_file
from cbm_core.images.viewing import UnusableImage
from cbm_core.machine import usable_cores
from cbm_shards.parallel import run_ahead

T = TypeVar("T")
IMAGES_PER_TASK = 16
NO_SUCH_FILE = "there is no such file"


class BadImages(UserError):
    """Some images cannot be read, and the message lists them."""


def _decode_or_explain(name: str, read: Callable[[str], bytes], least_side: int = 0) -> DecodedFile | str:
    """Return the decoded image `name`, or the reason why it cannot be used."""
    try:
        return decode_file(read(name), least_side=least_side)
    except FileNotFoundError:
        return NO_SUCH_FILE
    except (UnusableImage, OSError, ValueError) as error:
        return str(error)


def map_images(
    function: Callable[[DecodedFile], T], names: Sequence[str], read: Callable[[str], bytes], least_side: int = 0
) -> Iterator[tuple[str, T | str]]:
    """Decode images in parallel, and apply a function to each one.

    Args:
        function: Takes a decoded image. It must not return a string.
        names: The images' names.
        read: Returns the bytes of the image with a given name.
        least_side: If above 0, a JPEG may be decoded at a smaller scale, down to this side.

    Yields:
        Each name, in order, with the function's result, or with a string that says why the image cannot be used.
    """

    def apply(part: Sequence[str]) -> list[T | str]:
        files = (_decode_or_explain(name, read, least_side) for name in part)
        return [file if isinstance(file, str) else function(file) for file in files]

    parts = (names[start : start + IMAGES_PER_TASK] for start in range(0, len(names), IMAGES_PER_TASK))
    threads = usable_cores()
    for part, (results,) in run_ahead(((part, [partial(apply, part)]) for part in parts), threads, depth=2 * threads):
        yield from zip(part, results, strict=True)


def find_unusable_images(names: Sequence[str], read: Callable[[str], bytes]) -> dict[str, str]:
    """Decode the images `names`, whose bytes `read` returns. Return the reason for each one that cannot be used."""
    return {name: fault for name, fault in map_images(lambda _: None, names, read) if fault}
