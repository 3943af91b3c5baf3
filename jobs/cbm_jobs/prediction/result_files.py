"""Writes the results of `predict` to a CSV or Parquet file, in a way that can be resumed.

The workers store each finished part in the folder `OUT.parts`. When all parts are there, they are joined into `OUT`.
A part's file has a line of JSON with its tally and a checksum, and then its rows: lines of CSV, or an Arrow stream.
"""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from cbm_core.errors import Damaged, UserError, short_list
from cbm_core.events import Emit, Notice, Progress
from cbm_core.gpus import check_device, explain_out_of_memory
from cbm_core.ranks import Worker
from cbm_core.saved.model import load_model
from cbm_core.storage.files import (
    Location,
    atomic_write,
    file_checksum,
    json_digest,
    read_versioned_json,
    sorted_glob,
    write_json,
)
from cbm_core.storage.locks import locked
from cbm_core.storage.overwriting import check_replaceable, has_checksum
from cbm_distributed.worker.torch_settings import INFERENCE_MEMORY_ADVICE
from cbm_jobs.prediction.result_tables import csv_header, csv_lines, in_single_precision
from cbm_jobs.prediction.tally import Tally
from cbm_jobs.prediction.worker import PartPredictor, PredictionTask, cut_into_parts
from cbm_shards.parallel import run_ahead

FORMAT_VERSION = 1
ENDINGS = (".csv", ".parquet")
ROW_GROUP_BYTES = 2**27  # a Parquet writer keeps a record of each column of each row group, so they must be few
PARTS_READ_AT_ONCE = 4
RESUME_HINT = "Repeat the command to continue. The finished images are kept."
SETTINGS_FILE = "settings.json"
SETTINGS_MARK = {"format_version": FORMAT_VERSION, "kind": "parts of predictions"}
PART_NAME = re.compile(r"[0-9]{10}-[0-9a-f]{16}\.part")
TEMPORARY_NAME = re.compile(rf"\.({PART_NAME.pattern}|{SETTINGS_FILE})\.[0-9a-f]{{8}}\.partial")


class StoredParts(NamedTuple):
    """What the workers have stored."""

    columns: pa.Schema
    files: list[Location]  # in the order of the images
    tally: Tally


class _PartContent(NamedTuple):
    """What the file of one part holds."""

    tally: Tally
    rows: bytes  # from `ResultFile.encode`


@dataclass(frozen=True)
class ResultFile:
    """The file that `--out` names, with its parts."""

    path: Location

    @property
    def is_csv(self) -> bool:
        """Whether it is CSV, and not Parquet."""
        return self.path.name.lower().endswith(".csv")

    @property
    def parts_folder(self) -> Location:
        """Where the parts are, until the file is finished."""
        return self.path.parent / f"{self.path.name}.parts"

    @property
    def _record(self) -> Location:
        """The file with the checksum of what was written, since a CSV file has no room for a mark."""
        return self.path.parent / f".{self.path.name}.json"

    def check(self) -> None:
        """Raise a `UserError` if the name has neither ending, or if a person's file would be replaced."""
        if not self.path.name.lower().endswith(ENDINGS):
            raise UserError(f"--out must end in {' or '.join(ENDINGS)}, which chooses the format.")
        check_replaceable(self.path, "a table of predictions", lambda path: has_checksum(path, self._checksums()))

    def _checksums(self) -> list[str]:
        """Return the checksums of the files that were last written here. A damaged record has none."""
        return list(_read_if_intact(self._record).get("checksums", []))

    @contextmanager
    def opened(self, settings: dict[str, Any], emit: Emit) -> Iterator[None]:
        """Hold the folder of parts during the block, and remove the parts if the block ends without an error.

        Raises:
            UserError: If another command holds it, or its parts were made with other `settings`.
        """
        folder = self.parts_folder
        settings_file = folder / SETTINGS_FILE
        is_empty = not folder.is_dir() or all(path.name.startswith(".") for path in folder.iterdir())
        if folder.is_file() or not (is_empty or _read_if_intact(settings_file).get("kind") == SETTINGS_MARK["kind"]):
            raise UserError(f"{folder} exists, and does not hold parts of predictions. Choose another --out.")
        if isinstance(folder, Path):
            folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / ".lock", f"Another command is writing {self.path}."):
            stored = _read_if_intact(settings_file)
            changed = [key for key, value in settings.items() if stored.get(key) != value]
            if changed and any(part and part.tally.results for part in map(_read_part, self._files(PART_NAME))):
                raise UserError(
                    f"The unfinished predictions in {folder} differ in: {short_list(changed)}. "
                    "Repeat the command that began them, remove that folder, or choose another --out."
                )
            write_json(settings_file, SETTINGS_MARK | settings)
            try:
                yield
            except KeyboardInterrupt:
                emit(Notice(RESUME_HINT))
                raise
            for path in [*self._files(PART_NAME), *self._files(TEMPORARY_NAME), settings_file]:
                path.unlink(missing_ok=True)
        if isinstance(folder, Path):
            (folder / ".lock").unlink(missing_ok=True)
            with suppress(OSError):  # it holds a file of the user's
                folder.rmdir()

    def _files(self, name: re.Pattern[str]) -> list[Location]:
        """Return the files with such a `name` in the folder of parts."""
        return [path for path in sorted_glob(self.parts_folder, "*") if name.fullmatch(path.name)]

    def encode(self, table: pa.Table) -> bytes:
        """Return the rows of `table` as a part stores them."""
        if self.is_csv:
            return csv_lines(table).encode()
        table = table.cast(in_single_precision(table.schema))
        stream = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_stream(stream, table.schema, options=options) as writer:
            writer.write_table(table)
        return bytes(stream.getvalue())

    def join(self, parts: StoredParts, emit: Emit) -> None:
        """Write the file from its `parts`. It appears whole or not at all."""
        rows = _read_rows(parts.files, emit)
        with atomic_write(self.path) as scratch:
            if self.is_csv:
                with scratch.open("wb") as file:
                    file.write(csv_header(parts.columns).encode())
                    file.writelines(rows)
            else:
                _write_parquet(scratch, in_single_precision(parts.columns), rows)
            self.check()  # a person may have saved a file there in the meantime
            checksums = [*self._checksums()[-1:], file_checksum(scratch)]  # the earlier file is still in its place
            write_json(self._record, {"format_version": FORMAT_VERSION, "checksums": checksums})


def store_parts(
    task: PredictionTask,
    run: Location,
    file: ResultFile,
    settings: dict[str, Any],
    skip_bad_images: bool,
    worker: Worker,
) -> StoredParts:
    """Predict and store this rank's share of the parts that are missing. Every rank must call this.

    A part's name has a hash of the settings and of its images, so a part whose images have changed is made again.

    Args:
        task: What to predict.
        run: The folder of the model.
        file: Where the results go.
        settings: Everything but the images that the results depend on.
        skip_bad_images: If false, a part with an image that could not be read is made again.
        worker: This rank.
    """
    ranks, total = worker.ranks, len(task.images)
    check_device(ranks.device)
    model = load_model(run)
    parts = cut_into_parts(total, model)[ranks.rank :: ranks.size]
    files = {
        part: file.parts_folder / f"{part.start:010}-{json_digest([settings, task.images.digest(part)])}.part"
        for part in parts
    }
    existing = {path.name for path in file.parts_folder.glob("*.part")}
    found = ((part, _read_part(path)) for part, path in files.items() if path.name in existing)
    tallies = {part: content.tally for part, content in found if content}
    missing = [part for part in parts if part not in tallies or (tallies[part].unreadable and not skip_bad_images)]
    images_here = sum(map(len, missing))
    images_left = sum(ranks.gather(images_here))
    if images_left < total:
        worker.emit(Notice(f"{total - images_left:,} of {total:,} images are done already."))

    def show_progress(done_here: int) -> None:
        """Only the leader's events are shown, so the other ranks are taken to be as far as it is."""
        worker.emit(Progress("predicting", total - images_left + images_left * done_here // images_here, total))

    with explain_out_of_memory(INFERENCE_MEMORY_ADVICE):
        predictor = PartPredictor(task, model, worker)
        with closing(predictor.predict(missing, show_progress)) as predicted:
            for part in predicted:
                table, tallies[part.positions] = predictor.table(part)
                _write_part(files[part.positions], tallies[part.positions], file.encode(table))
    of_ranks = ranks.gather([(part.start, files[part], tallies[part]) for part in parts])
    stored = sorted((entry for of_rank in of_ranks for entry in of_rank), key=lambda entry: entry[0])
    return StoredParts(
        predictor.columns, [path for _, path, _ in stored], sum((tally for *_, tally in stored), Tally())
    )


def _read_if_intact(path: Location) -> dict[str, Any]:
    """Return the JSON record at `path`, or an empty one if it is missing, damaged or not ours."""
    with suppress(Damaged):
        if path.is_file():
            return read_versioned_json(path, FORMAT_VERSION)
    return {}


def _write_part(path: Location, tally: Tally, rows: bytes) -> None:
    first_line = json.dumps({"tally": asdict(tally), "crc32": zlib.crc32(rows)})
    with atomic_write(path) as scratch:
        scratch.write_bytes(f"{first_line}\n".encode() + rows)


def _read_part(path: Location) -> _PartContent | None:
    """Return the content of the part at `path`, or None if it is damaged."""
    first_line, _, rows = path.read_bytes().partition(b"\n")
    try:
        record = json.loads(first_line)
        return _PartContent(Tally(**record["tally"]), rows) if record["crc32"] == zlib.crc32(rows) else None
    except (ValueError, TypeError, KeyError):
        return None


def _read_rows(parts: list[Location], emit: Emit) -> Iterator[bytes]:
    """Yield the encoded rows of each of the `parts`."""
    jobs = ((path, [partial(_read_part, path)]) for path in parts)
    for number, (path, (content,)) in enumerate(run_ahead(jobs, PARTS_READ_AT_ONCE, PARTS_READ_AT_ONCE), 1):
        if content is None:
            raise Damaged(f"{path} is damaged. Repeat the command, which makes it again.")
        yield content.rows
        emit(Progress("writing", number, len(parts)))


def _write_parquet(path: Path, columns: pa.Schema, parts: Iterable[bytes]) -> None:
    """Write the Arrow streams `parts` as one Parquet file."""
    text_columns = [field.name for field in columns if field.type == pa.string()]
    with pq.ParquetWriter(path, columns, compression="zstd", use_dictionary=text_columns) as writer:
        tables, size = [], 0
        for part in parts:
            tables.append(pa.ipc.open_stream(part).read_all())
            size += tables[-1].get_total_buffer_size()
            if size >= ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(tables))
                tables, size = [], 0
        if tables:
            writer.write_table(pa.concat_tables(tables))
