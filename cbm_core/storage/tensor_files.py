"""Named tensors on disk, as safetensors, and their checksums."""

import hashlib
from collections.abc import Mapping

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cbm_core.errors import UserError
from cbm_core.storage.files import Location, atomic, local_copy

Tensors = dict[str, Tensor]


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
            return {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata()
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(f"{path} is missing or damaged: {error}") from None


def tensors_checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        checksum.update(name.encode())
        checksum.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()[:16]
