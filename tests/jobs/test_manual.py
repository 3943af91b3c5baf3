"""Runs the manual's commands as they are written, and compares the manual with the code."""

import contextlib
import io
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import kinds
import toy
from cbm_core.config_parsing import parse_overrides
from cbm_core.plugins.registry import built_in_methods
from cbm_jobs.common.command_line import CommandLine
from cbm_jobs.common.commands import find_command
from cbm_jobs.runs.recipe_files import load_config, recipe_names

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BIRDS = ["tern", "albatross", "puffin"]
# Files that the reader is told to write: the page that shows each, and the language of its first such block.
SHOWN_FILES = {
    "classes.csv": ("README.md", "csv"),
    "phrases.txt": ("docs/guides/few-concept-labels.md", "text"),
    "parts.csv": ("docs/guides/parts.md", "csv"),
    "new-classes.csv": ("docs/guides/revise.md", "csv"),
    "grid.yaml": ("docs/guides/compare.md", "yaml"),
    "mine.py": ("docs/guides/plugins.md", "python"),
}
# These install, open a browser or need a cluster. Other tests cover them.
NOT_RUN = ("make ", "source ", "cbm ui", "cbm submit")
ADDED_FLAGS = {
    "cbm sweep": " --parallel 1",  # so that the trials run in this process, and Ray need not start
    "cbm concepts": " --keep '*'",  # the images are noise, so no phrase is true of any
}
# These guides need a cluster or the papers' data, so their commands are only parsed.
GUIDES_NOT_RUN = ["cluster", "kubernetes", "papers"]
GUIDES_WITH_THEIR_TEST = ["own-table", "mlflow", "other-labels"]
GUIDES = sorted({page.stem for page in ROOT.glob("docs/guides/*.md")} - {*GUIDES_NOT_RUN, *GUIDES_WITH_THEIR_TEST})
SLOW_COMMANDS = {  # only `make test-long` runs these
    "few-concept-labels": ("cbm concepts", "cbm train sequential --data phrased"),  # downloads 1.5 GB
    "annotators": ("cbm sweep did-it-help",),  # 27 trials
}


def code_blocks(page):
    """Return the language and the text of each code block of a page, with continued lines joined."""
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text().replace("\\\n", ""), re.DOTALL | re.MULTILINE)


def cbm_arguments(line):
    """Return the words after `cbm` in a shell line, up to any redirection, pipe or comment."""
    return shlex.split(re.split(r" [>|] ", line)[0], comments=True)[1:]


def write_inputs(folder):
    """Write the files that the pages expect: images as a table and as class folders, and the files that they show."""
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
    rows += [{**row, "annotator": "dee"} for row in rows[:10]]  # second opinions
    toy.write_table(folder, rows)
    toy.write_table(folder, [{key: row[key] for key in row if key != "species"} for row in rows], "answers.csv")
    birds = [{"image": f"birds/{BIRDS[n % 3]}/{n:04d}.jpg", "label": toy.CLASSES[n % 3]} for n in range(1, 31)]
    toy.write_table(folder, birds, "unused.csv")
    for name, (page, language) in SHOWN_FILES.items():
        (folder / name).write_text(next(text for kind, text in code_blocks(page) if kind == language))
    (folder / "examples").mkdir()
    shutil.copy(ROOT / "examples/focal.py", folder / "examples")


def run_in_this_process(line):
    """Run a `cbm` line, and return its output. A new process for each line would spend most of its time on imports."""
    command, rest = find_command(cbm_arguments(line))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert CommandLine(command).run(rest) == 0, line
    return output.getvalue()


def run_in_a_shell(line):
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(line, shell=True, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr[-2000:]}"
    return done.stdout


@contextlib.contextmanager
def serving(line):
    """Run a `cbm serve` line on a free port, and give its address."""
    words = [sys.executable, "-m", "cbm_jobs", *cbm_arguments(line), "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(found[0] for text in server.stderr if (found := re.search(r"127.0.0.1:\d+", text)))
        finally:
            server.terminate()


def run_page(page, folder, skipped=()):
    """Run a page's shell and Python blocks in `folder`, and return what each shell line printed."""
    printed = []
    address = "127.0.0.1:8000"
    with contextlib.chdir(folder), contextlib.ExitStack() as servers:
        for number, (language, text) in enumerate(code_blocks(page)):
            is_a_shown_file = any(text == Path(name).read_text() for name in SHOWN_FILES)
            if language == "python" and not is_a_shown_file and "run_id" not in text:
                Path(f"block_{number}.py").write_text(text)  # a plug-in's checksum needs its source in a file
                runpy.run_path(str(Path(f"block_{number}.py").resolve()), run_name="__main__")
            for line in text.splitlines() if language == "sh" else []:
                if line.startswith((*NOT_RUN, *skipped)):
                    continue
                if line.startswith("cbm serve"):
                    address = servers.enter_context(serving(line))
                elif line.startswith("cbm "):
                    flags = ADDED_FLAGS.get(" ".join(line.split()[:2]), "")
                    printed.append(run_in_this_process(line.partition("  #")[0] + flags))
                else:
                    printed.append(run_in_a_shell(line.replace("127.0.0.1:8000", address)))
    return printed


@pytest.fixture(scope="module")
def after_the_first_guide(tmp_path_factory):
    """A folder with `data` and `runs/cbm`, which the other guides use."""
    folder = tmp_path_factory.mktemp("manual")
    write_inputs(folder)
    run_page("docs/guides/own-table.md", folder)
    return folder


@pytest.fixture
def folder(after_the_first_guide, tmp_path, empty_registry):
    """A copy of that folder, for one guide to work in."""
    return shutil.copytree(after_the_first_guide, tmp_path / "work")


@pytest.mark.full
def test_the_readme_runs(tmp_path):
    write_inputs(tmp_path)
    run_page("README.md", tmp_path)
    assert (tmp_path / "birds.html").is_file()


@pytest.mark.full
def test_the_tutorial_ends_at_a_server_that_knows_its_bird(tmp_path):
    write_inputs(tmp_path)
    (first,), (answered,) = map(json.loads, run_page("docs/tutorial.md", tmp_path)[-2:])
    assert first["label"] == "tern"
    assert answered["label"] == "tern"
    assert first["ask_next"] in first["concepts"]
    assert answered["ask_next"] != "forked tail"
    assert answered["probabilities"]["tern"] >= first["probabilities"]["tern"]  # only terns have a forked tail


@pytest.mark.full
@pytest.mark.parametrize("guide", GUIDES)
def test_the_guide_runs(folder, guide):
    run_page(f"docs/guides/{guide}.md", folder, SLOW_COMMANDS.get(guide, ()))


@pytest.mark.full
@pytest.mark.long
@pytest.mark.parametrize("guide", SLOW_COMMANDS)
def test_the_guide_runs_with_its_slow_commands(folder, guide):
    run_page(f"docs/guides/{guide}.md", folder)


@pytest.mark.full
def test_the_guide_to_other_labels_runs(tmp_path):
    page = "docs/guides/other-labels.md"
    rows = kinds.leaves(60, 0, 0)
    rows["image"] = [f"photos/{n:04d}.jpg" for n in range(1, 61)]
    rows["findings"] = ["|".join(row.index[row == 1]) or "none" for _, row in rows[kinds.FINDINGS].iterrows()]
    rows = rows.assign(rater_a=rows["crop"], rater_b=rows["crop"].where(rows.index % 3 > 0, ""))
    shown = pd.read_csv(io.StringIO(dict(code_blocks(page))["csv"]))
    write_inputs(tmp_path)
    toy.write_table(tmp_path, rows[shown.columns].to_dict("records"), "leaves.csv")
    kinds.write_films(tmp_path / "films")
    run_page(page, tmp_path)
    assert len(pd.read_csv(tmp_path / "consensus.csv")) == 60
    assert {path.name for path in (tmp_path / "studio").iterdir()} == {"findings-config.xml", "findings-tasks.json"}


@pytest.mark.full
def test_a_delivered_run_can_be_registered_and_used_by_its_address(folder, client, monkeypatch):
    run_page("docs/guides/mlflow.md", folder)
    monkeypatch.chdir(folder)
    experiment = client.get_experiment_by_name("data")
    (newest,) = client.search_runs([experiment.experiment_id], max_results=1)
    (registering,) = [text for _, text in code_blocks("docs/guides/serve.md") if "run_id" in text]
    exec(registering, {"run_id": newest.info.run_id})
    predictions = [
        run_in_this_process(f"cbm predict {run} photos/0001.jpg --json") for run in ("runs/cbm", "models:/birds/latest")
    ]
    assert predictions[0] == predictions[1]


def test_every_cbm_line_of_the_manual_parses(monkeypatch):
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", "http://localhost:8265")  # as the guide to clusters does
    for page in PAGES:
        blocks = [text for language, text in code_blocks(page) if language == "sh"]
        for line in re.findall(r"^cbm .*", "".join(blocks), re.MULTILINE):
            words = cbm_arguments(line)
            while words:  # `submit` and `k8s render` hold another command
                command, rest = find_command(words)
                options = CommandLine(command).parse(rest)
                words = options.get("command")
            overrides = parse_overrides(options.get("overrides") or [])
            if command.name == "train" and options["recipe"] in recipe_names() and not options["plugins"]:
                load_config(options["recipe"], {**overrides, "init_from": None})


def test_the_generated_references_are_up_to_date():
    pages = runpy.run_path(str(ROOT / "scripts/generate_reference.py"))["pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "Run `make docs`, or `python scripts/generate_reference.py`, and commit the result."


def test_the_table_of_methods_has_every_method_and_recipe():
    listed = re.findall(r"^\| `([\w-]+)` \|", (ROOT / "docs/reference/methods.md").read_text(), re.MULTILINE)
    general_recipes = [name for name in recipe_names() if "/" not in name]
    assert sorted(listed) == sorted({*built_in_methods(), *general_recipes})


def test_every_guide_starts_with_a_question_and_is_in_the_index():
    index = (ROOT / "docs/index.md").read_text()
    for guide in ROOT.glob("docs/guides/*.md"):
        title = guide.read_text().partition("\n")[0].removeprefix("# ")
        assert title.endswith("?")
        assert f"[{title}](guides/{guide.name})" in index


def test_the_readme_is_short():
    assert len((ROOT / "README.md").read_text().split()) <= 700


def test_the_manuals_links_lead_somewhere():
    for page in PAGES:
        for target, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if section:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert section in anchors, f"{page.name}: {target}#{section}"
