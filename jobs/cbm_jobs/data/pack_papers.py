"""`cbm pack` for the data sets of the papers: CUB, OAI, CIFAR-10H, CIFAR-10N, ImageNet and ImageNet-PI."""

from typing import Literal

from cbm_core.events import Notice
from cbm_core.storage.files import input_location, local_path, to_location
from cbm_jobs.common.parameter_types import DataPath, InputFile, InputFolder, InputPath, OutputFolder, Seed
from cbm_jobs.common.terminal import terminal
from cbm_jobs.data.inspect import DatasetSummary, inspect
from cbm_jobs.data.pack import optional_path, pack_source
from cbm_jobs.data.pack_workers import PackingJob
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.source import Source
from cbm_shards.importers.cifar10h import import_cifar10h
from cbm_shards.importers.cifar10n import import_cifar10n
from cbm_shards.importers.cifar_files import CifarOptions
from cbm_shards.importers.cub import CubOptions, import_cub
from cbm_shards.importers.cub_files import open_cub
from cbm_shards.importers.imagenet import import_imagenet
from cbm_shards.importers.imagenet_pi import import_imagenet_pi
from cbm_shards.importers.oai import OaiOptions, import_oai
from cbm_shards.importers.parts import PartClicks
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.packing.destination import check_destination, lock_destination
from cbm_shards.packing.layers import MODEL_PRIVILEGED, write_layer
from cbm_shards.packing.work import PackingWork


def pack_cub(
    source: InputPath,
    out: OutputFolder,
    *,
    concepts: Literal["published", "vote", "answers"] = "published",
    traveling_birds: InputFolder | None = None,
    parts: InputFile | None = None,
    class_concepts: InputFile | None = None,
    val_ids: InputFile | None = None,
    val_fraction: float | None = None,
    allow_missing: bool = False,
    max_side: int | None = None,
    seed: Seed = 0,
    quiet: bool = False,
) -> DatasetSummary:
    """Pack the CUB-200-2011 birds, with concepts as in the concept bottleneck paper.

    Args:
        source: The CUB_200_2011 folder, or its .tgz file.
        out: A new folder for the data set.
        concepts: Which concepts to store. "published" is the paper's 112 attributes, by each class's majority vote.
            "vote" is the attributes that win that vote in at least 10 classes. "answers" is all 312 attributes, as the
            crowd workers answered them for each image.
        traveling_birds: The paper's folder CUB_fixed, to take the images from. In them, each species has one kind of
            background in training, and another in test.
        parts: A table of clicks on the birds' parts, as for `cbm pack table`.
        class_concepts: A table of each class's concepts, to use instead of a vote. It has the column class_id, and a
            0/1 column for each attribute.
        val_ids: A file with the image ids of the val split.
        val_fraction: The share of the training images to draw for val. By default 0.2.
        allow_missing: Pack the images that are there and name the missing ones, instead of stopping.
        max_side: Shrink larger images until their longer side has this many pixels.
        seed: The seed for the random draws and for shuffling the stored images.
        quiet: Print only warnings.

    Returns:
        A description of the new data set, as from `inspect`.
    """
    check_destination(to_location(out))
    options = CubOptions(
        concepts,
        optional_path(class_concepts),
        optional_path(val_ids),
        val_fraction,
        allow_missing,
        seed,
        optional_path(traveling_birds),
    )
    with open_cub(local_path(source)) as root:
        birds = import_cub(root, options)
        if parts is not None:
            of_clicks = TableOptions("image", "", parts=input_location(parts))
            birds = PartClicks(of_clicks, list(birds.rows["image"])).add_to(birds)
        return pack_source(birds, out, max_side=max_side, seed=seed, quiet=quiet)


def pack_oai(
    source: InputPath,
    out: OutputFolder,
    *,
    exclude: InputFile | None = None,
    val_fraction: float = 0.1,
    test_fraction: float = 0.31,
    allow_missing: bool = False,
    seed: Seed = 0,
    quiet: bool = False,
) -> DatasetSummary:
    """Pack the knee X-rays of the Osteoarthritis Initiative, prepared as in the concept bottleneck paper.

    Args:
        source: The release's folder, with kxr_sq_buNN.txt for the visits 00, 01, 03, 05 and 06, and the X-rays with
            their contents.csv. Or a table of cropped knees, with the columns image, ID, XRKL and concepts such as
            XROSFM.
        out: A new folder for the data set.
        exclude: A file of patients, barcodes or images to leave out, one on each line. Use it to apply the paper's
            quality and demographic filters. It moves no patient to another split.
        val_fraction: The share to draw for val. A patient's knees stay in one split.
        test_fraction: The share to draw for test, also by patient.
        allow_missing: Pack the images that are there and name the missing ones, instead of stopping.
        seed: The seed for the random draws and for shuffling the stored images.
        quiet: Print only warnings.

    Returns:
        A description of the new data set, as from `inspect`.
    """
    check_destination(to_location(out))
    options = OaiOptions(optional_path(exclude), val_fraction, test_fraction, allow_missing, seed)
    imported = import_oai(local_path(source, follow_links=False), options)
    return pack_source(imported, out, seed=seed, quiet=quiet)


def pack_cifar10h(
    source: InputPath,
    out: OutputFolder,
    *,
    cifar: InputFolder | None = None,
    annotators: Literal["paper", "all"] = "paper",
    val_fraction: float = 0.0,
    seed: Seed = 0,
    quiet: bool = False,
) -> DatasetSummary:
    """Pack CIFAR-10H's human labels for training, and CIFAR-10's clean training set for testing.

    Args:
        source: The file cifar10h-raw.csv, its zip file, or their folder.
        out: A new folder for the data set.
        cifar: The folder that holds cifar-10-batches-py. By default it is looked for beside `source`, and in the folder
            above.
        annotators: Whose labels to keep. "paper" is the 41 annotators who agree with CIFAR-10 less than 85% of the
            time, and 41 others drawn with `seed`.
        val_fraction: The share of the training images to draw for val.
        seed: The seed for the random draws and for shuffling the stored images.
        quiet: Print only warnings.

    Returns:
        A description of the new data set, as from `inspect`.
    """
    check_destination(to_location(out))
    options = CifarOptions(optional_path(cifar), val_fraction, seed)
    imported = import_cifar10h(local_path(source, follow_links=False), annotators, options)
    return pack_source(imported, out, seed=seed, quiet=quiet)


def pack_cifar10n(
    source: InputPath,
    out: OutputFolder,
    *,
    cifar: InputFolder | None = None,
    labels: Literal["all", "random1", "random2", "random3", "worst", "aggregate"] = "all",
    val_fraction: float = 0.0,
    seed: Seed = 0,
    quiet: bool = False,
) -> DatasetSummary:
    """Pack CIFAR-10N's human labels for training, and CIFAR-10's clean test set.

    Args:
        source: The file CIFAR-10_human.pt, or its folder. The privileged information comes from
            side_info_cifar10N.csv, beside it or one folder up.
        out: A new folder for the data set.
        cifar: The folder that holds cifar-10-batches-py. By default it is looked for beside `source`, and in the folder
            above.
        labels: Which of the release's sets of labels to keep. "all" is three labels for each image. With "worst" and
            "aggregate", the annotator is the first worker who gave that label.
        val_fraction: The share of the training images to draw for val.
        seed: The seed for the random draws and for shuffling the stored images.
        quiet: Print only warnings.

    Returns:
        A description of the new data set, as from `inspect`.
    """
    check_destination(to_location(out))
    options = CifarOptions(optional_path(cifar), val_fraction, seed)
    imported = import_cifar10n(local_path(source, follow_links=False), labels, options)
    return pack_source(imported, out, seed=seed, quiet=quiet)


def pack_imagenet(
    source: InputPath,
    out: OutputFolder,
    *,
    val_labels: InputFile | None = None,
    val_fraction: float = 0.0,
    max_side: int | None = None,
    seed: Seed = 0,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    quiet: bool = False,
) -> DatasetSummary:
    """Pack ImageNet from its class folders or its tar files. Its validation set becomes the test split.

    Args:
        source: A folder with the training images as train/SYNSET/, train/SYNSET.tar or ILSVRC2012_img_train.tar, and
            any validation images as val/ or ILSVRC2012_img_val.tar. Kaggle's layout works too. Tar files are read
            without unpacking. Class folders may also be in a bucket.
        out: A new folder for the data set. If packing it was interrupted, the same command resumes.
        val_labels: The validation images' labels, if they are not in `source`: the devkit, LOC_val_solution.csv, or a
            file with a synset on each line.
        val_fraction: The share of the training images to draw for val.
        max_side: Shrink larger images until their longer side has this many pixels.
        seed: The seed for the random draws and for shuffling the stored images.
        workers: The number of workers. More than one runs on Ray. The data set is the same for any number.
        cpus_per_worker: The cores of each worker. By default, an equal share of this machine's, or 1 on a cluster.
        quiet: Print only warnings.

    Returns:
        A description of the new data set, as from `inspect`.
    """
    check_destination(to_location(out))
    top = input_location(source)
    labels = None if val_labels is None else input_location(val_labels)

    def read_source(_: PackingWork) -> Source:
        return import_imagenet(top, labels, val_fraction, seed)

    PackingJob(read_source, to_location(out), max_side, seed, [top, labels]).run(quiet, workers, cpus_per_worker)
    return inspect(out)


def pack_imagenet_pi(source: InputPath, out: OutputFolder, *, data: DataPath, quiet: bool = False) -> DatasetSummary:
    """Add ImageNet-PI's published labels to a packed ImageNet, as a layer that copies no image.

    Args:
        source: The release's low_noise or high_noise folder.
        out: A new folder for the layer.
        data: The data set that `cbm pack imagenet` made.
        quiet: Print only warnings.

    Returns:
        A description of the new data set, as from `inspect`.
    """
    folder = to_location(out)
    check_destination(folder)
    base = Dataset(data)
    rows, warnings = import_imagenet_pi(local_path(source), base)
    with terminal(quiet) as emit, lock_destination(folder):
        for text in warnings:
            emit(Notice(text, warning=True))
        write_layer(base, folder, rows, MODEL_PRIVILEGED)
    return inspect(out)
