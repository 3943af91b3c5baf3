"""Named tensors on disk, as safetensors, and their checksums."""

import hashlib
import json
import zlib
from collections.abc import Mapping

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cbm_core.errors import Damaged
from cbm_core.storage.files import Location, atomic, local_copy

Tensors = dict[str, Tensor]
CHECKSUM = "crc32"  # in the metadata. A file without it is from a release that wrote none


def snapshot(tensors: Mapping[str, Tensor]) -> Tensors:
    """A copy in host memory that later updates leave alone."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def are_finite(tensors: Mapping[str, Tensor]) -> bool:
    """With one wait for their device. A sum is finite only if all its terms are."""
    sums = [tensor.sum(dtype=torch.float32) for tensor in tensors.values() if tensor.is_floating_point()]
    return bool(torch.stack(sums).isfinite().all())


def save_tensors(path: Location, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    save_snapshot(path, snapshot(tensors), metadata)


def save_snapshot(path: Location, tensors: Tensors, metadata: dict[str, str] | None = None) -> None:
    """The tensors must be contiguous, in host memory, and share none of it."""
    metadata = {**(metadata or {}), CHECKSUM: _crc32(tensors, metadata or {})}
    with atomic(path) as scratch:
        try:
            save_file(tensors, scratch, metadata)
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(f"Could not write {path}: {error}") from None


def load_tensors(path: Location) -> Tensors:
    return load_with_metadata(path)[0]


def load_with_metadata(path: Location) -> tuple[Tensors, dict[str, str]]:
    try:
        with local_copy(path) as copy, safe_open(copy, "pt") as file:
            tensors, metadata = {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata() or {}
    except (SafetensorError, FileNotFoundError) as error:
        raise Damaged(f"{path} is missing or damaged: {str(error).rstrip('.')}.") from None
    if CHECKSUM in metadata and metadata.pop(CHECKSUM) != _crc32(tensors, metadata):
        raise Damaged(f"{path} is damaged: its content differs from its checksum.")
    return tensors, metadata


def is_whole(path: Location) -> bool:
    try:
        load_tensors(path)
    except Damaged:
        return False
    return True


def _crc32(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    """Not a cryptographic hash, which would take several times as long beside the training loop."""
    layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    checksum = zlib.crc32(json.dumps([layout, metadata], sort_keys=True).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(_bytes_of(tensors[name]), checksum)
    return f"{checksum:08x}"


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def tensors_checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        checksum.update(name.encode())
        checksum.update(_bytes_of(tensor))
    return checksum.hexdigest()[:16]
