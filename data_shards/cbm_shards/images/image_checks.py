"""Decode many image files on all cores, and give a reason for each one that cannot be used."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from cbm_core.errors import UserError
from cbm_core.images.validation import DecodedFile, decode_file
from cbm_core.images.viewing import UnusableImage
from cbm_shards.parallel import run_ahead

T = TypeVar("T")
IMAGES_PER_TASK = 16
NO_SUCH_FILE = "there is no such file"


class BadImages(UserError):
    """Some images cannot be read, and the message lists them."""


def map_images(
    function: Callable[[DecodedFile], T],
    names: Sequence[str],
    read: Callable[[str], bytes],
    least_side: int,
    threads: int,
    requests: int,
) -> Iterator[tuple[str, T | str]]:
    """Decode images in parallel, and apply a function to each one.

    Args:
        function: Takes a decoded image. It must not return a string.
        names: The images' names.
        read: Returns the bytes of the image with a given name.
        least_side: If above 0, a JPEG may be decoded at a smaller scale, down to this side.
        threads: How many images are decoded at a time.
        requests: How many are read at a time, from a bucket. It is 0 for a disk.

    Yields:
        Each name, in order, with the function's result, or with a string that says why the image cannot be used.
    """
    free_cores = threading.Semaphore(threads)

    def apply_to_one(name: str) -> T | str:
        with ExitStack() as stack:
            try:
                content = read(name)
                stack.enter_context(free_cores)
                file = decode_file(content, least_side=least_side)
            except FileNotFoundError:
                return NO_SUCH_FILE
            except (UnusableImage, OSError, ValueError) as error:
                return str(error)
            return function(file)

    def apply(part: Sequence[str]) -> list[T | str]:
        return [apply_to_one(name) for name in part]

    size = 1 if requests else IMAGES_PER_TASK
    parts = (names[start : start + size] for start in range(0, len(names), size))
    at_once = threads + requests
    for part, (results,) in run_ahead(((part, [partial(apply, part)]) for part in parts), at_once, depth=2 * at_once):
        yield from zip(part, results, strict=True)
