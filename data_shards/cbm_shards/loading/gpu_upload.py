"""Copy batches from the decoders' shared memory to a GPU, while the GPU computes the previous step."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from cbm_core.images.decoding import Pixels

PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


class Uploader:
    """Pins the shared `memory`, and copies from it to the `gpu` on a separate CUDA stream.

    If the driver refuses to pin the memory, the copies are still correct, and only take longer.
    """

    def __init__(self, memory: mmap.mmap, gpu: torch.device) -> None:
        self._gpu = gpu
        self._stream = torch.cuda.Stream(gpu)
        self._bytes = np.frombuffer(memory, np.uint8)  # which keeps it mapped for as long as it is pinned
        self._uploads: dict[int, torch.cuda.Event] = {}
        # Pin on another thread: CUDA remembers a failure per thread, and PyTorch would blame the next kernel.
        with ThreadPoolExecutor(1) as elsewhere:
            self.is_pinned = elsewhere.submit(self._pin).result()

    def upload(self, slot: int, pixels: Pixels) -> Tensor:
        """Start copying the `pixels` of a `slot` to the GPU, and return the tensor. Later kernels wait for the copy."""
        main = torch.cuda.current_stream(self._gpu)
        with torch.cuda.stream(self._stream):
            image = torch.from_numpy(pixels).to(self._gpu, non_blocking=True)
        self._uploads[slot] = self._stream.record_event()
        main.wait_event(self._uploads[slot])
        image.record_stream(main)
        return image

    def wait_for(self, slot: int) -> None:
        """Wait until the last copy from `slot` has ended, so that the slot may be written again."""
        if upload := self._uploads.pop(slot, None):
            upload.synchronize()

    def close(self) -> None:
        """Wait for all copies, and unpin the memory."""
        self._stream.synchronize()
        if self.is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self._bytes.ctypes.data)

    def _pin(self) -> bool:
        """Try to pin the memory, and return True on success."""
        torch.cuda.set_device(self._gpu)
        return int(torch.cuda.cudart().cudaHostRegister(self._bytes.ctypes.data, self._bytes.size, PORTABLE)) == 0
