"""Writes the files from which MLflow builds a model's environment: a wheel of our code, and its requirements.

This project is on no package index, so a requirement by name would install whatever a stranger has put there.
"""

import base64
import hashlib
import io
import platform
import zipfile
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import metadata, util
from pathlib import Path
from typing import Any

import yaml

PACKAGES = ("cbm_core", "cbm_shards", "cbm_distributed", "cbm_jobs")
SOURCE_SUFFIXES = {".py", ".pyi", ".typed", ".yaml", ".html", ".css", ".js"}
WHEEL_FORMAT = "Wheel-Version: 1.0\nGenerator: cbm-tram\nRoot-Is-Purelib: true\nBuild: {build}\nTag: py3-none-any\n"
# MLflow's names for these, as in its own models with wheels.
WHEELS = "wheels"
REQUIREMENTS = "requirements.txt"
PYTHON_ENV = "python_env.yaml"
CONDA_ENV = "conda.yaml"


def write_environment(card: Mapping[str, Any], folder: Path) -> None:
    """Write the wheel and the three files of requirements to a model's `folder`. `card` is its model.json."""
    name, content = running_code_as_wheel()
    (folder / WHEELS).mkdir(exist_ok=True)
    (folder / WHEELS / name).write_bytes(content)
    requirement = f"{WHEELS}/{name}"
    if card["config"]["backbone"]["name"].startswith("transformers:"):
        requirement += "[transformers]"
    (folder / REQUIREMENTS).write_text(f"{requirement}\n")

    python = platform.python_version()
    for_virtualenv = {"python": python, "build_dependencies": ["pip"], "dependencies": [f"-r {REQUIREMENTS}"]}
    (folder / PYTHON_ENV).write_text(yaml.safe_dump(for_virtualenv))
    for_conda = {"channels": ["conda-forge"], "dependencies": [f"python={python}", "pip", {"pip": [requirement]}]}
    (folder / CONDA_ENV).write_text(yaml.safe_dump({"name": "mlflow-env", **for_conda}))


@cache
def running_code_as_wheel() -> tuple[str, bytes]:
    """Return the file name and the content of a wheel of the packages that this process imports.

    A build tool would need pyproject.toml, which an installed copy and a submitted job both lack. The name's build tag
    is a checksum of the code, because MLflow reuses an environment whose requirements have the same text.
    """
    installed = metadata.distribution("cbm-tram")
    info = f"cbm_tram-{installed.version}.dist-info"
    headers = (installed.read_text("METADATA") or "").partition("\n\n")[0]  # the README follows them
    files = dict(_source_files())
    files[f"{info}/METADATA"] = f"{headers.rstrip()}\n".encode()
    files[f"{info}/entry_points.txt"] = (installed.read_text("entry_points.txt") or "").encode()
    build = f"0{hashlib.sha256(_record(files).encode()).hexdigest()[:12]}"  # it must begin with a digit
    files[f"{info}/WHEEL"] = WHEEL_FORMAT.format(build=build).encode()
    files[f"{info}/RECORD"] = f"{_record(files)}{info}/RECORD,,\n".encode()

    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as wheel:
        for name, data in files.items():
            wheel.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)  # a ZipInfo has a fixed date
    return f"cbm_tram-{installed.version}-{build}-py3-none-any.whl", content.getvalue()


def _source_files() -> Iterator[tuple[str, bytes]]:
    """Yield each source file's name in the wheel, and its content. Other files in a checkout are left out."""
    for package in PACKAGES:
        spec = util.find_spec(package)
        assert spec is not None
        folder = Path(str(spec.origin)).parent
        for path in sorted(folder.rglob("*")):
            name = path.relative_to(folder)
            if path.suffix in SOURCE_SUFFIXES and not any(part.startswith(".") for part in name.parts):
                yield f"{package}/{name.as_posix()}", path.read_bytes()


def _record(files: Mapping[str, bytes]) -> str:
    """Return the lines of a wheel's RECORD file, which lists the checksum and size of each of `files`."""
    lines = []
    for name, data in files.items():
        checksum = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        lines.append(f'"{name}",sha256={checksum},{len(data)}\n')
    return "".join(lines)
