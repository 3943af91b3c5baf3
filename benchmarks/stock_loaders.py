"""Other libraries' loaders, set up as their documentation shows. Each takes a random resized crop and flips."""

import zlib
from pathlib import Path
from typing import Any

import webdataset
from torchvision import transforms

from cbm_shards.loading.ffcv_library import import_ffcv


def stock_webdataset(shards: list[str], size: int, batch_size: int, **options: Any) -> Any:
    """Return a WebDataset pipeline. Like our loader it gives uint8 pixels, which is faster than normalised floats."""
    steps = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
    augment = transforms.Compose(steps)
    return (
        webdataset.WebDataset(shards, shardshuffle=False, **options)
        .decode("pil")
        .to_tuple("jpg;png", "json")
        .map_tuple(augment, lambda document: zlib.crc32(document["label"].encode()) % 2)
        .batched(batch_size)
    )


def stock_ffcv(beton: Path, size: int, batch_size: int) -> Any:
    """Return FFCV's loader for this .beton file, with one worker."""
    ffcv = import_ffcv()
    from ffcv.transforms import RandomHorizontalFlip, ToTensor

    image = [ffcv.fields.rgb_image.RandomResizedCropRGBImageDecoder((size, size)), RandomHorizontalFlip(), ToTensor()]
    order = ffcv.loader.OrderOption.RANDOM
    return ffcv.Loader(str(beton), batch_size, num_workers=1, order=order, drop_last=False, pipelines={"image": image})
