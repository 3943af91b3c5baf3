"""`cbm pack` for the papers' data sets."""

from typing import Any

from cbm_core.events import Notice
from cbm_core.storage.files import local_path, locate
from cbm_jobs.common.parameter_types import DataPath, InputFile, InputFolder, InputPath, OutputFolder, Seed
from cbm_jobs.common.terminal import terminal
from cbm_jobs.data.inspect import inspect
from cbm_jobs.data.pack import optional_path, pack_source
from cbm_shards.format.dataset import Dataset
from cbm_shards.importers.cifar10h import import_cifar10h
from cbm_shards.importers.cifar10n import import_cifar10n
from cbm_shards.importers.cifar_files import CifarOptions
from cbm_shards.importers.cub import CubOptions, import_cub
from cbm_shards.importers.cub_files import cub_root
from cbm_shards.importers.imagenet import import_imagenet
from cbm_shards.importers.imagenet_pi import import_imagenet_pi
from cbm_shards.importers.oai import OaiOptions, import_oai
from cbm_shards.packing.destination import check_destination, claim
from cbm_shards.packing.layers import MODEL_PRIVILEGED, write_layer


def pack_cub(
    source: InputPath,
    out: OutputFolder,
    *,
    concepts: str = "published",
    class_concepts: InputFile | None = None,
    val_ids: InputFile | None = None,
    val_fraction: float | None = None,
    allow_missing: bool = False,
    max_side: int | None = None,
    seed: Seed = 0,
    quiet: bool = False,
) -> dict[str, Any]:
    """Pack CUB-200-2011 from its folder or its archive."""
    check_destination(locate(out))
    files = optional_path(class_concepts), optional_path(val_ids)
    options = CubOptions(concepts, *files, val_fraction, allow_missing, seed)
    with cub_root(local_path(source)) as root:
        return pack_source(import_cub(root, options), out, max_side, seed, quiet)


def pack_oai(
    source: InputPath,
    out: OutputFolder,
    *,
    exclude: InputFile | None = None,
    val_fraction: float = OaiOptions.val_fraction,
    test_fraction: float = OaiOptions.test_fraction,
    allow_missing: bool = False,
    seed: Seed = 0,
    quiet: bool = False,
) -> dict[str, Any]:
    """Pack the Osteoarthritis Initiative's knees from its release, or from a table of cropped ones."""
    check_destination(locate(out))
    options = OaiOptions(optional_path(exclude), val_fraction, test_fraction, allow_missing, seed)
    return pack_source(import_oai(local_path(source, follow_links=False), options), out, None, seed, quiet)


def pack_cifar10h(
    source: InputPath,
    out: OutputFolder,
    *,
    cifar: InputFolder | None = None,
    annotators: str = "paper",
    val_fraction: float = 0.0,
    seed: Seed = 0,
    quiet: bool = False,
) -> dict[str, Any]:
    """Pack CIFAR-10H's labels for training, and CIFAR-10's clean training set for testing."""
    check_destination(locate(out))
    options = CifarOptions(optional_path(cifar), val_fraction, seed)
    return pack_source(
        import_cifar10h(local_path(source, follow_links=False), annotators, options), out, None, seed, quiet
    )


def pack_cifar10n(
    source: InputPath,
    out: OutputFolder,
    *,
    cifar: InputFolder | None = None,
    labels: str = "all",
    val_fraction: float = 0.0,
    seed: Seed = 0,
    quiet: bool = False,
) -> dict[str, Any]:
    """Pack CIFAR-10N's labels for training, and CIFAR-10's clean test set."""
    check_destination(locate(out))
    options = CifarOptions(optional_path(cifar), val_fraction, seed)
    return pack_source(import_cifar10n(local_path(source, follow_links=False), labels, options), out, None, seed, quiet)


def pack_imagenet(
    source: InputPath,
    out: OutputFolder,
    *,
    val_labels: InputFile | None = None,
    val_fraction: float = 0.0,
    max_side: int | None = None,
    seed: Seed = 0,
    quiet: bool = False,
) -> dict[str, Any]:
    """Pack ImageNet from its class folders or its tar files. Its validation set becomes the test split."""
    check_destination(locate(out))
    found = import_imagenet(local_path(source, follow_links=False), optional_path(val_labels), val_fraction, seed)
    return pack_source(found, out, max_side, seed, quiet)


def pack_imagenet_pi(source: InputPath, out: OutputFolder, *, data: DataPath, quiet: bool = False) -> dict[str, Any]:
    """Join the ImageNet-PI release to the packed ImageNet in `data`, as a layer that copies no image."""
    check_destination(folder := locate(out))
    rows, notes = import_imagenet_pi(local_path(source), base := Dataset(data))
    with terminal(quiet) as emit, claim(folder):
        for text in notes:
            emit(Notice(text, warning=True))
        write_layer(base, folder, rows, MODEL_PRIVILEGED)
    return inspect(out)
