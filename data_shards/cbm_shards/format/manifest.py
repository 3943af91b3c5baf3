"""`manifest.json`, which lists a data set's files and schema. It is written last, so it marks a complete data set."""

from itertools import islice
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from cbm_core.errors import Damaged, UserError
from cbm_core.images.folders import files_below, has_image_extension
from cbm_core.migrations import DATA_VERSION, upgrade_manifest
from cbm_core.schema import ImageReading, Record, Schema
from cbm_core.storage.files import Location, json_digest, read_versioned_json, write_json

MANIFEST = "manifest.json"
UNFINISHED_MARK = "UNFINISHED"
RELABELLING = "relabelling"  # in a layer, the folder with the records of `cbm relabel`
PHRASES = "phrases"  # in a layer, the folder with the records of `cbm concepts`
WRONG_CHECKSUM = "is damaged: its checksum differs from the manifest's."
SPLITS = ("train", "val", "test")
UNLABELLED = "unlabelled"  # images with concepts and no label. They are stored like a split
FILES_TO_LOOK_AT = 1000  # to tell whether a folder without a manifest holds images
# For each visible part of an image, its clicks as (x, y): fractions of the upright image, from the top left.
Clicks = dict[str, tuple[tuple[float, float], ...]]


class StoredFile(Record):
    """One file of a data set, with its size and checksum."""

    path: str  # relative to the manifest, or a URL
    bytes: int
    sha256: str


class Shard(StoredFile):
    """A tar file of images, or a .npy file of embeddings."""

    images: int


class Split(Record):
    """The files of one split, and its numbers of images and of annotation rows."""

    images: int
    rows: int
    shards: tuple[Shard, ...]
    index: StoredFile
    annotations: StoredFile
    dropped: int = 0  # images of the index that have no annotation here. `images` does not count them

    @property
    def files(self) -> list[StoredFile]:
        """All the split's files: its shards, its index and its annotations."""
        return [*self.shards, self.index, self.annotations]

    @property
    def images_fingerprint(self) -> str:
        """A hash of the split's shards. A layer has the same one as its base."""
        return json_digest([shard.sha256 for shard in self.shards])


class ClickedImage(Record):
    """A training image in which a person has clicked the parts."""

    sample: int  # its row in the index of train
    clicks: Clicks


class Manifest(Record):
    """The content of `manifest.json`."""

    format_version: int = DATA_VERSION
    bit_depth: Literal[8, 16, 32]  # 32 for embeddings
    splits: dict[str, Split]
    columns: Schema
    changed_images: int = 0  # how many images format 1 would have stored with other pixels
    image_reading: ImageReading = "viewed"  # how the image files became pixels. Models trained on this data inherit it
    unlabelled: Split | None = None
    cleaned: bool = False  # it is a layer that `cbm clean` wrote, or lies over one
    part_of: str | None = None  # the fingerprint of its base, if it only leaves out images that a model has trained on
    clicked: tuple[ClickedImage, ...] = ()

    @property
    def stored_splits(self) -> dict[str, Split]:
        """The splits by name, including the unlabelled images if there are any."""
        return self.splits | ({UNLABELLED: self.unlabelled} if self.unlabelled else {})

    @property
    def is_cleaned(self) -> bool:
        """True if `cbm clean` wrote this layer, or a layer below it."""
        return self.cleaned

    @property
    def fingerprint(self) -> str:
        """A hash of the data set's files and schema. It stays the same when the data set is moved or copied."""
        checksums = {name: [file.sha256 for file in split.files] for name, split in self.stored_splits.items()}
        clicked = [image.model_dump(mode="json") for image in self.clicked]
        return json_digest([checksums, self.columns.model_dump(mode="json", exclude_defaults=True), *clicked])

    def write(self, folder: Location) -> None:
        """Write this manifest into `folder`, which completes the data set."""
        write_json(folder / MANIFEST, self.model_dump(mode="json"))


def read_manifest(folder: Location) -> Manifest:
    """Return the manifest of the data set in `folder`, upgraded to the newest format.

    If there is none, raise a `UserError` that says what the folder is, and what to do.
    """
    path = folder / MANIFEST
    if not path.is_file():
        if (folder / UNFINISHED_MARK).exists():
            raise UserError(f"Packing {folder} did not finish. Run its `cbm pack` command again.")
        if (folder / RELABELLING).is_dir():
            raise UserError(f"Relabelling into {folder} did not finish. Run its `cbm relabel` command again.")
        if (folder / PHRASES / "run.json").is_file():
            raise UserError(f"Labelling {folder} did not finish. Run its `cbm concepts` command again.")
        if folder.is_file():
            raise UserError(f"{folder} is a file, and not a packed data set. `cbm pack table` packs a table.")
        if _holds_images(folder):
            raise UserError(
                f"{folder} is a folder of images, and not a packed data set. Pack it once with "
                f"`cbm pack folder {folder} --out DATA`, and then name DATA."
            )
        fault = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {fault}. Make a data set with `cbm pack`.")
    try:
        return Manifest.model_validate(upgrade_manifest(read_versioned_json(path, DATA_VERSION)))
    except ValidationError as error:
        raise Damaged(f"{path} is damaged: {error}") from None


def stored_version(folder: Location) -> int:
    """Return the format version that the data set in `folder` was written in, to show to the user."""
    return int(read_versioned_json(folder / MANIFEST, DATA_VERSION)["format_version"])


def _holds_images(folder: Location) -> bool:
    """Return True if `folder` is a local folder with image files in it, and is not a run."""
    is_plain = isinstance(folder, Path) and not (folder / "run.json").exists()  # a run has its plots
    return is_plain and any(map(has_image_extension, islice(files_below(Path(str(folder))), FILES_TO_LOOK_AT)))
