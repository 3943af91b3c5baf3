"""Save and load named tensors as safetensors files, with a checksum that detects damage."""

import hashlib
import json
import zlib
from collections.abc import Mapping

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cbm_core.errors import Damaged
from cbm_core.storage.files import Location, atomic_write, local_copy

Tensors = dict[str, Tensor]
CHECKSUM = "crc32"  # the key in the file's metadata. Files from old releases do not have it


def snapshot(tensors: Mapping[str, Tensor]) -> Tensors:
    """Return contiguous CPU copies of `tensors`, which later training steps do not change."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def are_finite(tensors: Mapping[str, Tensor]) -> bool:
    """Return True if `tensors` hold no NaN or infinity.

    It tests their sums, so that it waits for the GPU only once.
    """
    sums = [tensor.sum(dtype=torch.float32) for tensor in tensors.values() if tensor.is_floating_point()]
    return bool(torch.stack(sums).isfinite().all())


def save_tensors(path: Location, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Copy `tensors` to the CPU and write them to `path` atomically, with a checksum and any text `metadata`."""
    save_snapshot(path, snapshot(tensors), metadata)


def save_snapshot(path: Location, tensors: Tensors, metadata: dict[str, str] | None = None) -> None:
    """Write `tensors` to `path` atomically, with a checksum and any text `metadata`, without copying them.

    The tensors must be contiguous, on the CPU, and share no memory, as those from `snapshot` are.
    """
    metadata = {**(metadata or {}), CHECKSUM: _crc32(tensors, metadata or {})}
    with atomic_write(path) as scratch:
        try:
            save_file(tensors, scratch, metadata)
        except SafetensorError as error:  # safetensors reports a full disk this way
            raise OSError(f"Could not write {path}: {error}") from None


def load_tensors(path: Location) -> Tensors:
    """Return the tensors in the file at `path`, on the CPU. Raise `Damaged` if it is missing or damaged."""
    return load_with_metadata(path)[0]


def load_with_metadata(path: Location) -> tuple[Tensors, dict[str, str]]:
    """Return the tensors and the metadata in the file at `path`. Raise `Damaged` if it is missing or damaged."""
    try:
        with local_copy(path) as copy, safe_open(copy, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            metadata = file.metadata() or {}
    except (SafetensorError, FileNotFoundError) as error:
        raise Damaged(f"{path} is missing or damaged: {str(error).rstrip('.')}.") from None
    if CHECKSUM in metadata and metadata.pop(CHECKSUM) != _crc32(tensors, metadata):
        raise Damaged(f"{path} is damaged: its content differs from its checksum.")
    return tensors, metadata


def is_intact_tensor_file(path: Location) -> bool:
    """Return True if the tensor file at `path` exists, loads, and matches its checksum."""
    try:
        load_tensors(path)
    except Damaged:
        return False
    return True


def _crc32(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    """Return a CRC-32 of the tensors' names, types, shapes and values, and of the metadata.

    A cryptographic hash would take several times as long, and this runs beside the training loop.
    """
    layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    checksum = zlib.crc32(json.dumps([layout, metadata], sort_keys=True).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(_bytes_of(tensors[name]), checksum)
    return f"{checksum:08x}"


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def tensors_checksum(tensors: Mapping[str, Tensor]) -> str:
    """Return a hash of the names and values of `tensors`, as 16 hexadecimal digits. It identifies a set of weights."""
    checksum = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        checksum.update(name.encode())
        checksum.update(_bytes_of(tensor))
    return checksum.hexdigest()[:16]
