"""The commands of the README and of the first guide, as they are written, and the reference against the program."""

import os
import re
import subprocess
import sys
from itertools import chain
from pathlib import Path

import pytest
import typer

import toy
from cbm_jobs.cli import app

ROOT = Path(__file__).parents[2]
NOT_HERE = (
    "make ",
    "source ",
    "cbm ui",
    "cbm submit",
    "cbm doctor",
)  # these install, serve or need a cluster, and have their tests


def blocks(page):
    return re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text().replace("\\\n", ""), re.DOTALL)


@pytest.mark.full
@pytest.mark.parametrize(
    "pages",
    [
        ["README.md", "docs/using.md"],
        ["docs/data.md"],
        ["docs/python.md"],
        pytest.param(["docs/noisy-labels.md"], marks=pytest.mark.long),
    ],
    ids="+".join,
)
def test_the_commands_run(tmp_path, pages):
    rows = [
        {
            "image": f"photos/{n:04d}.jpg",
            "species": ["albatross", "tern"][n % 2],
            "has_wing::black": n % 2,
            "has_wing::white": "" if n % 5 == 0 else 1 - n % 2,
            "annotator": ["ana", "ben", "cy"][n % 3],
        }
        for n in range(1, 31)
    ]
    toy.write_table(tmp_path, rows)
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    del environment["MLFLOW_TRACKING_URI"]
    commands = []
    for language, block in chain.from_iterable(map(blocks, pages)):
        lines = [["sh", "-c", line] for line in block.splitlines() if not line.startswith(NOT_HERE)]
        commands += lines if language == "sh" else [[sys.executable, "-c", block]]
    assert commands
    for command in commands:
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, f"{command[-1]}\n{done.stderr[-2000:]}"


def test_the_reference_has_every_command_and_flag():
    reference = (ROOT / "docs/commands.md").read_text()

    def check(command, name):
        for own, child in getattr(command, "commands", {}).items():
            check(child, f"{name} {own}")
        if not hasattr(command, "commands"):
            (row,) = re.findall(rf"^\| \[?`{name}[ `].*", reference, re.MULTILINE)
            flags = {own.opts[0] for own in command.params if own.opts[0].startswith("--")}
            assert flags - set(re.findall(r"--[a-z-]+", row + reference.partition("\n## ")[0])) == set(), name

    check(typer.main.get_command(app), "cbm")


def test_the_manuals_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if section else [""]
            assert section in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], section
