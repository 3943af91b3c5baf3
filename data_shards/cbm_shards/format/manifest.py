"""`manifest.json`: written last, so a folder that has one is a whole data set."""

from itertools import islice
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from cbm_core.errors import Damaged, UserError
from cbm_core.images.folders import files_below, has_image_ending
from cbm_core.migrations import DATA_VERSION, upgrade_manifest
from cbm_core.schema import ImageReading, Record, Schema
from cbm_core.storage.files import Location, digest, read_versioned, write_json

MANIFEST = "manifest.json"
UNFINISHED_MARK = "UNFINISHED"
RELABELLING = "relabelling"  # the folder of the job that made a layer
PHRASES = "phrases"  # the same, for a layer of concepts
WRONG_CHECKSUM = "is damaged: its checksum differs from the manifest's."
SPLITS = ("train", "val", "test")
UNLABELLED = "unlabelled"  # images with concepts and no label. They are stored as a split is
FILES_TO_LOOK_AT = 1000


class StoredFile(Record):
    path: str  # relative to the manifest
    bytes: int
    sha256: str


class Shard(StoredFile):
    images: int


class Split(Record):
    images: int
    rows: int
    shards: tuple[Shard, ...]
    index: StoredFile
    annotations: StoredFile
    dropped: int = 0  # images of the index that have no annotation here. `images` does not count them

    @property
    def files(self) -> list[StoredFile]:
        return [*self.shards, self.index, self.annotations]

    @property
    def images_fingerprint(self) -> str:
        return digest([shard.sha256 for shard in self.shards])


class Manifest(Record):
    format_version: int = DATA_VERSION
    bit_depth: Literal[8, 16]
    splits: dict[str, Split]
    columns: Schema
    changed_images: int = 0  # those that version 1 would have stored with other pixels
    image_reading: ImageReading = "viewed"
    unlabelled: Split | None = None
    cleaned: bool = False  # it is a layer that `cbm clean` wrote, or lies over one
    part_of: str | None = None  # the fingerprint of its base, if it only leaves out images that a model has trained on

    @property
    def stored_splits(self) -> dict[str, Split]:
        return self.splits | ({UNLABELLED: self.unlabelled} if self.unlabelled else {})

    @property
    def is_cleaned(self) -> bool:
        return self.cleaned

    @property
    def fingerprint(self) -> str:
        """Names the content, wherever it lies."""
        checksums = {name: [file.sha256 for file in split.files] for name, split in self.stored_splits.items()}
        return digest([checksums, self.columns.model_dump(mode="json", exclude_defaults=True)])

    def write(self, folder: Location) -> None:
        write_json(folder / MANIFEST, self.model_dump(mode="json"))


def read_manifest(folder: Location) -> Manifest:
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
        return Manifest.model_validate(upgrade_manifest(read_versioned(path, DATA_VERSION)))
    except ValidationError as error:
        raise Damaged(f"{path} is damaged: {error}") from None


def stored_version(folder: Location) -> int:
    """The version that the data set was written in, to show to the user."""
    return int(read_versioned(folder / MANIFEST, DATA_VERSION)["format_version"])


def _holds_images(folder: Location) -> bool:
    is_plain = isinstance(folder, Path) and not (folder / "run.json").exists()  # a run has its plots
    return is_plain and any(map(has_image_ending, islice(files_below(Path(str(folder))), FILES_TO_LOOK_AT)))
