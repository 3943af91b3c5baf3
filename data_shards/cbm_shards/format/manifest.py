"""`manifest.json`: written last, so a folder that has one is a whole data set."""

from typing import Any, Literal

from cbm_core.errors import UserError
from cbm_core.schema import Record, Schema
from cbm_core.storage.files import Location, digest, read_record, write_json

FORMAT_VERSION = 3  # only a cleaned layer needs it
PACKED_VERSION = 2
MANIFEST = "manifest.json"
UNFINISHED_MARK = "UNFINISHED"
RELABELLING = "relabelling"  # the folder of the job that made a layer
WRONG_CHECKSUM = "is damaged: its checksum differs from the manifest's."
SPLITS = ("train", "val", "test")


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
    format_version: int = PACKED_VERSION
    bit_depth: Literal[8, 16]
    splits: dict[str, Split]
    columns: Schema
    changed_images: int = 0  # those that version 1 would have stored with other pixels
    raw_pixels: bool = False  # in a cleaned layer over data of version 1

    @property
    def as_viewed(self) -> bool:
        """Whether its images were packed as a viewer shows them. Version 1 kept their raw values."""
        return self.format_version >= 2 and not self.raw_pixels

    @property
    def fingerprint(self) -> str:
        """Names the content, wherever it lies."""
        checksums = {name: [file.sha256 for file in split.files] for name, split in self.splits.items()}
        return digest([checksums, self.columns.model_dump(mode="json", exclude_defaults=True)])

    def write(self, folder: Location) -> None:
        """With only the keys of its own version."""
        later: dict[str, Any] = (
            {} if self.format_version >= 3 else {"raw_pixels": True, "splits": {"__all__": {"dropped"}}}
        )
        later |= {} if self.format_version >= 2 else {"changed_images": True}
        write_json(folder / MANIFEST, self.model_dump(mode="json", exclude=later))


def read_manifest(folder: Location) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        if (folder / UNFINISHED_MARK).exists():
            raise UserError(f"Packing {folder} did not finish. Run its `cbm pack` command again.")
        if (folder / RELABELLING).is_dir():
            raise UserError(f"Relabelling into {folder} did not finish. Run its `cbm relabel` command again.")
        fault = f"has no {MANIFEST}" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {fault}. Make a data set with `cbm pack`.")
    return read_record(path, Manifest, FORMAT_VERSION)
