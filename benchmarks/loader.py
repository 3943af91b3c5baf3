"""Images per CPU-second of our loader and of stock WebDataset, on the same shards, taking turns.

Both read, decode, take a random resized crop to 224 px, flip, and give labelled uint8 batches on one thread.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import webdataset
from torchvision import transforms

import cbm_jobs
from cbm_shards import Loader

IMAGE_SIZE, BATCH_SIZE = 224, 64
Epoch = Callable[[], int]


def ours(data: Path) -> Epoch:
    loader = Loader(data, batch_size=BATCH_SIZE, image_size=IMAGE_SIZE, augment="crop-flip", threads=1)
    return lambda: sum(len(batch.image) for batch in loader)


def stock(data: Path) -> Epoch:
    augment = transforms.Compose(
        [transforms.RandomResizedCrop(IMAGE_SIZE), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
    )
    pipeline = (
        webdataset.WebDataset(sorted(map(str, data.glob("shards/train-*.tar"))), shardshuffle=False)
        .decode("pil")
        .to_tuple("jpg;png", "json")
        .map_tuple(augment, lambda document: document["label"])
        .batched(BATCH_SIZE)
    )
    return lambda: sum(len(images) for images, _ in pipeline)


def images_per_cpu_second(epoch: Epoch) -> float:
    started = time.process_time()  # of all threads
    return epoch() / (time.process_time() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV with the columns image and split")
    parser.add_argument("--label", default="synset")
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    torch.set_num_threads(1)

    print("| images | ours | stock WebDataset | ratio, median (range) |\n| --- | --- | --- | --- |")
    for name, max_side in {"originals": None, "longest side 400": 400}.items():
        with tempfile.TemporaryDirectory() as folder:
            roles = {"image": "image", "label": arguments.label, "split": "split"}
            cbm_jobs.pack_table(arguments.table, folder, **roles, max_side=max_side, quiet=True)
            epochs = ours(Path(folder)), stock(Path(folder))
            assert epochs[0]() == epochs[1]()  # also warms the page cache
            rates = [[images_per_cpu_second(epoch) for epoch in epochs] for _ in range(arguments.repeats)]
        our_rate, stock_rate = map(statistics.median, zip(*rates, strict=True))
        ratios = [first / second for first, second in rates]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {our_rate:,.0f} | {stock_rate:,.0f} | {spread} |")


if __name__ == "__main__":
    main()
