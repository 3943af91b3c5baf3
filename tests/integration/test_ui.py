"""`cbm ui` with several experiments, in a folder that was moved, in a real browser."""

import re
import shutil
import socket
import subprocess

import pytest
import requests
from playwright.sync_api import expect

import cbm_jobs
import toy

pytestmark = pytest.mark.integration
QUICK = {**toy.SETTINGS, **toy.CHOOSING_ON_VAL, **toy.FP32, "backbone.frozen": True, "augment": "none", "epochs": 4}


def test_it_opens_the_newest_experiment_and_shows_each_ones_runs(browser, data, tmp_path, monkeypatch, capsys):
    (project := tmp_path / "project").mkdir()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{project}/mlflow.db")
    for name in ("first", "second"):
        cbm_jobs.train("baseline", shutil.copytree(data, tmp_path / name), tmp_path / f"run-on-{name}", QUICK)
    printed_link = re.findall(r"then open (\S+)", capsys.readouterr().err)[-1]
    grid = {"recipe": "baseline", "grid": {"optimizer.lr": [1e-6, 0.02]}}
    result = cbm_jobs.sweep(grid, tmp_path / "first", tmp_path / "rates", QUICK, parallel=1, quiet=True)
    moved = project.rename(tmp_path / "moved project")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    with subprocess.Popen(
        toy.command("ui", moved, "--port", port, "--no-browser"), stderr=subprocess.PIPE, text=True
    ) as ui:
        try:
            said = "".join(iter(ui.stderr.readline, "Ctrl-C stops it.\n"))
            links = dict(re.findall(r"  (\w+): (\S+)", said))
            assert list(links) == ["first", "second"]
            assert re.search(r"MLflow is at (\S+)", said)[1] == links["first"]
            (weights, *_) = moved.glob("mlruns/*/artifacts/model/model.safetensors")
            query = {"run_uuid": weights.parents[2].name, "path": "model/model.safetensors"}
            served = requests.get(f"http://127.0.0.1:{port}/get-artifact", query, timeout=60)
            assert served.content == weights.read_bytes()

            page = browser.new_page(viewport={"width": 1900, "height": 1000})
            page.route(re.compile(r"^https?://(?!127\.0\.0\.1[:/])"), lambda route: route.abort())
            expect.set_options(timeout=30_000)

            page.goto(printed_link.replace(":5000/", f":{port}/"))
            expect(page.get_by_text("run-on-second").first).to_be_visible()

            page.goto(links["second"])
            expect(page.get_by_role("link", name="run-on-second")).to_be_visible()
            expect(page.get_by_role("columnheader", name="test/accuracy").first).to_be_visible()

            page.goto(links["first"])
            page.get_by_role("row").filter(has_text="rates").locator("button:visible").first.click()  # its +
            winner = page.get_by_role("link", name="baseline,lr=0.02,seed=0")
            expect(winner).to_be_visible()
            row_id = winner.evaluate("link => link.closest('[row-id]').getAttribute('row-id')")
            row = page.locator(f'[row-id="{row_id}"]')
            expect(row.locator('[col-id*="chosen"]')).to_have_text("yes")
            accuracy = result["trials"][1]["val"]["accuracy"]
            assert float(row.locator('[col-id*="val/accuracy"]').inner_text()) == pytest.approx(accuracy, abs=1e-3)

            page.get_by_role("link", name="rates", exact=True).first.click()
            expect(page.get_by_text("Chosen on val:")).to_have_text("Chosen on val: baseline lr=0.02.")
            assert re.search(r"^baseline lr=0.02 \* +1 +\d", page.locator("pre").first.inner_text(), re.MULTILINE)

            page.get_by_role("link", name="first", exact=True).first.click()  # back to the list of experiments
            page.get_by_role("table").get_by_role("link", name="first", exact=True).click()
            expect(page.get_by_role("link", name="run-on-first")).to_be_visible()
            page.get_by_role("button", name="Views").click()
            page.get_by_role("menu").get_by_text("cbm", exact=True).click()
            expect(page.get_by_role("columnheader", name="val/accuracy").first).to_be_visible()
        finally:
            ui.terminate()
