"""Validates many images on all cores, and gives a reason for each one that cannot be used."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from cbm_core.errors import UserError
from cbm_core.images.validation import StoredImage, take_in
from cbm_core.images.viewing import UnusableImage
from cbm_core.machine import usable_cores
from cbm_shards.parallel import run_ahead

IMAGES_PER_TASK = 16
NO_SUCH_FILE = "there is no such file"


class BadImages(UserError):
    """Some images cannot be read, and the message lists them."""


def image_or_fault(name: str, read: Callable[[str], bytes], max_side: int | None = None) -> StoredImage | str:
    try:
        return take_in(read(name), max_side)
    except FileNotFoundError:
        return NO_SUCH_FILE
    except (UnusableImage, OSError, ValueError) as error:
        return str(error)


def taken_in(
    names: Sequence[str], read: Callable[[str], bytes], max_side: int | None = None
) -> Iterator[tuple[str, StoredImage | str]]:
    def take(part: Sequence[str]) -> list[StoredImage | str]:
        return [image_or_fault(name, read, max_side) for name in part]

    parts = (names[start : start + IMAGES_PER_TASK] for start in range(0, len(names), IMAGES_PER_TASK))
    threads = usable_cores()
    for part, (results,) in run_ahead(((part, [partial(take, part)]) for part in parts), threads, depth=2 * threads):
        yield from zip(part, results, strict=True)


def faults_of(names: Sequence[str], read: Callable[[str], bytes]) -> dict[str, str]:
    return {name: result for name, result in taken_in(names, read) if isinstance(result, str)}
