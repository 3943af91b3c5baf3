"""Measures the images per CPU-second of our loader and of torchvision's, at 32 px with a padded crop and a flip.

torchvision reads an array in memory, as its CIFAR10 does. Both give uint8 pixels, and decoding is not timed.

Run: python benchmarks/small_images.py DATA
"""

import argparse
import statistics
from functools import partial
from pathlib import Path

import torch
from loader import epochs_over
from PIL import Image
from timing import cpu_time, format_ratio, seconds_taken, take_turns
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from cbm_core.allocator import keep_freed_memory
from cbm_shards import Loader

BATCH_SIZE = 128
EPOCHS = 3  # in a turn, since the clock of another process ticks only every 10 ms


class ImagesInMemory(Dataset):
    """A packed data set's images, served as torchvision's CIFAR10 serves its images."""

    def __init__(self, data: Path) -> None:
        self.images = torch.cat([batch.image for batch in Loader(data, image_size=32)]).permute(0, 2, 3, 1).numpy()
        steps = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
        self.augment = transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, position: int) -> tuple[torch.Tensor, int]:
        return self.augment(Image.fromarray(self.images[position])), position % 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a packed data set of 32 px images")
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(1)
    images = ImagesInMemory(arguments.data)
    loaders = {
        "ours": Loader(arguments.data, batch_size=BATCH_SIZE, image_size=32, augment="shift-flip", threads=1),
        "torchvision": DataLoader(images, BATCH_SIZE, shuffle=True),
    }
    measures = {name: partial(seconds_taken, epochs_over(loader, EPOCHS), cpu_time) for name, loader in loaders.items()}
    times = take_turns(measures, arguments.repeats)
    for name, measured in times.items():
        print(f"{name}: {EPOCHS * len(images) / statistics.median(measured):,.0f} images per CPU-second")
    print(f"ratio: {format_ratio(times['torchvision'], times['ours'])}")


if __name__ == "__main__":
    main()
