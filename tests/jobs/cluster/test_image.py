"""What can be checked of the image without Docker."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_torch_comes_from_an_index_that_lacks_its_dependencies(tmp_path):
    for name in ("torch", "torchvision"):
        (tmp_path / name).mkdir()
        with zipfile.ZipFile(wheel := tmp_path / name / f"{name}-9.0+cpu-py3-none-any.whl", "w") as archive:
            about = f"Metadata-Version: 2.1\nName: {name}\nVersion: 9.0+cpu\nRequires-Dist: filelock\n"
            archive.writestr(f"{name}-9.0+cpu.dist-info/METADATA", about)
            archive.writestr(f"{name}-9.0+cpu.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        (tmp_path / name / "index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
    (command,) = re.findall(r"^RUN (.*TORCH_INDEX.*)", (ROOT / "k8s/Dockerfile").read_text(), re.MULTILINE)
    settings = {"TORCH_INDEX": tmp_path.as_uri(), "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    settings |= {"PIP_CONFIG_FILE": os.devnull, "PIP_DRY_RUN": "1", "PIP_IGNORE_INSTALLED": "1"}
    settings |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    done = subprocess.run(["sh", "-c", command], env=settings, capture_output=True, text=True)
    assert "Would install torch-9.0+cpu torchvision-9.0+cpu" in done.stdout, done.stderr


def test_the_manual_builds_for_the_nodes_and_not_for_the_laptop():
    commands = re.findall(r"^docker build .*", (ROOT / "docs/guides/kubernetes.md").read_text(), re.MULTILINE)
    assert {"--platform linux/amd64" in command for command in commands} == {True}
