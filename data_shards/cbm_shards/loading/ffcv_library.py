"""Import FFCV, which is optional, and explain when it cannot be used."""

import importlib
import importlib.util
from typing import Any

import torch

from cbm_core.errors import UserError
from cbm_shards.format.dataset import Dataset

HOW_TO_INSTALL = "Run `make install-ffcv` in the cbm-tram folder, or leave loader at its default."
LONGEST_SIDE = 2**16 - 1


def check_ffcv(dataset: Dataset) -> None:
    """Raise a `UserError` if FFCV is not installed, or cannot hold the images of `dataset`."""
    if dataset.manifest.bit_depth == 16:
        raise UserError(f"FFCV holds only 8-bit images, and {dataset.folder} has 16-bit ones. Use loader=webdataset.")
    for part, split in (pair for name, pair in dataset.parts().items() if name != "test"):
        if max(part.samples(split).index[side].max() for side in ("width", "height")) > LONGEST_SIDE:
            raise UserError(f"FFCV holds no image with a side above {LONGEST_SIDE:,} pixels. Use loader=webdataset.")
    if importlib.util.find_spec("ffcv") is None:
        raise UserError(f"loader=ffcv needs FFCV, which is not installed. {HOW_TO_INSTALL}")


def import_ffcv() -> Any:
    """Import and return the `ffcv` module, without letting it change PyTorch's number of threads."""
    threads = torch.get_num_threads()
    try:
        return importlib.import_module("ffcv")
    except (ImportError, OSError) as error:
        raise UserError(f"FFCV cannot be imported: {error}. {HOW_TO_INSTALL}") from None
    finally:
        torch.set_num_threads(threads)  # FFCV sets it to 1
