"""The commands of the README and of the first guide, as they are written, and the reference against the program."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path

import pytest

import toy

ROOT = Path(__file__).parents[2]
BIRDS = ["tern", "albatross", "puffin"]
NOT_HERE = (
    "make ",
    "source ",
    "cbm ui",
    "cbm submit",
    "cbm doctor",
)  # these install, serve or need a cluster, and have their tests


def blocks(page):
    return re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text().replace("\\\n", ""), re.DOTALL)


def write_inputs(folder):
    """The pages' own table of classes and phrases, and images in their two layouts."""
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
    toy.write_table(folder, rows)
    birds = [{"image": f"birds/{BIRDS[n % 3]}/{n:04d}.jpg", "label": toy.CLASSES[n % 3]} for n in range(1, 31)]
    toy.write_table(folder, birds, "unused.csv")
    for name, page, kind in [("classes.csv", "README.md", "csv"), ("phrases.txt", "docs/concept-labels.md", "text")]:
        (folder / name).write_text(re.search(f"```{kind}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1])


@contextmanager
def serving(command, **options):
    """On a free port, in place of the pages' 8000."""
    words = [*shlex.split(command, comments=True), "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, **options) as server:
        try:
            yield next(found[0] for line in server.stderr if (found := re.search(r"127.0.0.1:\d+", line)))
        finally:
            server.terminate()


def run_pages(folder, pages, skipped=()):
    """Returns what each command printed."""
    write_inputs(folder)
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    del environment["MLFLOW_TRACKING_URI"]
    options, commands, printed = {"cwd": folder, "env": environment, "text": True}, [], []
    for language, block in chain.from_iterable(map(blocks, pages)):
        lines = [["sh", "-c", line] for line in block.splitlines() if not line.startswith((*NOT_HERE, *skipped))]
        commands += lines if language == "sh" else [[sys.executable, "-c", block]]
    with ExitStack() as servers:
        address = "127.0.0.1:8000"
        for *program, text in commands:
            if text.startswith("cbm serve"):
                address = servers.enter_context(serving(text, **options))
                continue
            if text.startswith("cbm concepts"):
                text += " --keep '*'"  # these images are noise, so no phrase is true of any
            command = [*program, text.replace("127.0.0.1:8000", address)]
            done = subprocess.run(command, capture_output=True, timeout=900, **options)
            assert done.returncode == 0, f"{text}\n{done.stderr[-2000:]}"
            printed.append(done.stdout)
    return printed


@pytest.mark.full
@pytest.mark.parametrize(
    ("pages", "skipped"),
    [
        (["README.md", "docs/using.md"], ["cbm sweep"]),
        (["docs/data.md"], []),
        (["docs/python.md"], []),
        pytest.param(["README.md"], [], marks=pytest.mark.long),
        pytest.param(["docs/noisy-labels.md"], [], marks=pytest.mark.long),
        pytest.param(["docs/tutorial.md", "docs/concept-labels.md"], ["python"], marks=pytest.mark.long),
    ],
    ids=lambda words: "+".join(words) or "all",
)
def test_the_commands_run(tmp_path, pages, skipped):
    assert run_pages(tmp_path, pages, skipped)


@pytest.mark.full
def test_the_tutorial_ends_at_a_server_that_knows_its_bird(tmp_path):
    (first,), (answered,) = map(json.loads, run_pages(tmp_path, ["docs/tutorial.md"])[-2:])
    assert first["label"] == answered["label"] == "tern"
    assert first["ask_next"] in first["concepts"]
    assert answered["ask_next"] != "forked tail"
    assert answered["probabilities"]["tern"] >= first["probabilities"]["tern"]  # only terns have a forked tail


def test_the_manuals_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if section else [""]
            assert section in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], section
