"""An `s3://` URL with the part of `pathlib.Path`'s interface that we use. A folder is a prefix that has objects."""

import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from cbm_core.errors import UserError
from cbm_core.storage.s3_requests import Conflict, request

SCHEME = "s3://"
LARGEST_SINGLE_UPLOAD = 2**28
before_writes: list[Callable[[], None]] = []  # each raises if this process has lost a lock


class Status(NamedTuple):
    st_size: int


@dataclass(frozen=True)
class S3Path:
    bucket: str
    key: str

    @classmethod
    def parse(cls, url: str) -> "S3Path":
        bucket, _, key = url.removeprefix(SCHEME).partition("/")
        if "@" in bucket:
            raise UserError("An s3:// URL takes no credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
        if not bucket:
            raise UserError(f"{url} names no bucket.")
        return cls(bucket, "") / key

    def __str__(self) -> str:
        return f"{SCHEME}{self.bucket}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> "S3Path":
        return S3Path(self.bucket, posixpath.normpath(posixpath.join("/", self.key, name.lstrip("/"))).lstrip("/"))

    @property
    def parts(self) -> tuple[str, ...]:
        return self.bucket, *PurePosixPath(self.key).parts

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def parent(self) -> "S3Path":
        return self / ".."

    @property
    def address(self) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.key}

    def with_suffix(self, suffix: str) -> "S3Path":
        return S3Path(self.bucket, str(PurePosixPath(self.key).with_suffix(suffix)))

    def resolve(self) -> "S3Path":
        return self

    def stat(self) -> Status:
        head = request(self, lambda s3: s3.head_object(**self.address))
        if "directory" in head.get("ContentType", ""):  # some servers answer for a prefix
            raise FileNotFoundError(f"{self} is a folder.")
        return Status(head["ContentLength"])

    def is_file(self) -> bool:
        try:
            return bool(self.key and self.stat())
        except FileNotFoundError:
            return False

    def is_dir(self) -> bool:
        return any(True for _ in self._keys(page_size=2))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator["S3Path"]:
        return self.glob("*")

    def glob(self, pattern: str) -> Iterator["S3Path"]:
        """`**/` may only come first."""
        wanted = pattern.removeprefix("**/").split("/")
        for name in self._keys(nested="/" in pattern):
            parts = name.split("/")[-len(wanted) :] if pattern.startswith("**/") else name.split("/")
            if len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted)):
                yield self / name

    def read_bytes(self, start: int = 0, size: int | None = None) -> bytes:
        """As from a file, it is shorter than `size` where the object ends before that."""
        span = {"Range": f"bytes={start}-{start + size - 1 if size else ''}"} if start or size else {}
        try:
            return bytes(request(self, lambda s3: s3.get_object(**self.address, **span)["Body"].read()))
        except Conflict:
            return b""

    def read_text(self, encoding: str) -> str:
        return self.read_bytes().decode(encoding)

    def download(self, target: Path) -> None:
        def fetch(s3: Any) -> None:
            with target.open("r+b" if target.exists() else "wb") as file:  # the cache sets room aside beforehand
                file.writelines(s3.get_object(**self.address)["Body"].iter_chunks(2**20))
                file.truncate()

        request(self, fetch)

    def upload(self, source: Path) -> None:
        """The object appears whole or not at all."""

        def send(s3: Any) -> None:
            with source.open("rb") as file:
                if source.stat().st_size > LARGEST_SINGLE_UPLOAD:
                    s3.upload_fileobj(file, self.bucket, self.key)
                else:
                    s3.put_object(**self.address, Body=file)

        self._write(send)

    def unlink(self, missing_ok: bool = True) -> None:
        self._write(lambda s3: s3.delete_object(**self.address))

    def _write(self, action: Callable[[Any], object]) -> None:
        def checked(s3: Any) -> None:  # at each try, since an outage is when a lock is lost
            for check in list(before_writes):
                check()
            action(s3)

        request(self, checked)

    def _keys(self, nested: bool = True, page_size: int = 1000) -> Iterator[str]:
        """Relative to this prefix."""
        prefix = f"{self.key}/" if self.key else ""
        query = {
            "Bucket": self.bucket,
            "Prefix": prefix,
            "MaxKeys": page_size,
            **({} if nested else {"Delimiter": "/"}),
        }
        while True:
            page = request(self, lambda s3: s3.list_objects_v2(**query))
            files = [entry["Key"] for entry in page.get("Contents", ()) if not entry["Key"].endswith("/")]
            folders = [entry["Prefix"].rstrip("/") for entry in page.get("CommonPrefixes", ())]
            yield from (key.removeprefix(prefix) for key in (*files, *folders))
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]
