"""`cbm serve` and the MLflow model, over real HTTP on loopback."""

import asyncio
import base64
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pandas as pd
import pytest
import requests
from PIL import Image

import cbm_jobs
import toy
from cbm_core import UserError, load_model
from cbm_core.config import flatten
from cbm_core.inference.results import ImageResult
from cbm_jobs.prediction.batching import Batcher
from cbm_jobs.prediction.request_limits import MOST_REQUESTS
from cbm_jobs.prediction.served_model import ImageRequest, ServedModel

CORRECTIONS = [{}, {"is_red": 1}, {"tone": "cold", "level": 12.5}]


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "run"
    cbm_jobs.train("sequential", data, folder, toy.SETTINGS | toy.FP32, quiet=True)
    return folder


@pytest.fixture(scope="module")
def images(data):
    return sorted((data.parent / "source/test").iterdir())


@contextmanager
def serving(*arguments):
    with subprocess.Popen(toy.command("serve", *arguments, "--port", 0), stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(found[0] for line in server.stderr if (found := re.search(r"http://127.0.0.1:\d+", line)))
        finally:
            server.send_signal(signal.SIGTERM)
        assert server.wait(30) == 0
        assert server.stderr.read() == ""


@pytest.fixture(scope="module")
def url(run):
    with serving(run, "--max-mb", 1, "--upload-seconds", 4) as address:
        yield address


def post(url, *files, **form):
    uploads = [("images", (str(file), file.read_bytes()) if isinstance(file, Path) else file) for file in files]
    return requests.post(f"{url}/predict", form, files=uploads, timeout=60)


def assert_same(found, expected):
    assert flatten(found) == pytest.approx(flatten(expected), abs=1e-4)


def encoded(size, kind, mode="1", **options):
    Image.new(mode, size).save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def test_eight_clients_each_get_what_predict_gives(run, url, images):
    expected = [cbm_jobs.predict(run, images, answers=given, explain=True, quiet=True) for given in CORRECTIONS]

    def client(number):
        for turn in range(12):
            chosen = [((number + turn + n) % len(images), (number + n) % 3) for n in range(1 + turn % 3)]
            corrections = json.dumps([CORRECTIONS[which] for _, which in chosen])
            results = post(url, *(images[n] for n, _ in chosen), corrections=corrections).json()
            for result, (n, which) in zip(results, chosen, strict=True):
                assert_same(result, expected[which][n])
                yield result

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda number: len(list(client(number))), range(8))) == [24] * 8
    (what_if,) = post(url, images[0], corrections=json.dumps(CORRECTIONS[1]), use="override").json()
    assert_same(what_if, cbm_jobs.predict(run, images[0], CORRECTIONS[1], explain=True, quiet=True)[0])
    assert "contributions" not in post(url, images[0], explain="false").json()[0]


def test_a_bad_request_gets_its_reason_and_the_server_goes_on(url, images):
    good = images[0].read_bytes()
    cases = [
        (post(url, images[0], ("cut.jpg", good[:400])), 422, "cut.jpg cannot be read"),
        (post(url, ("empty.jpg", b"")), 422, "the file is empty"),
        (post(url, ("big.jpg", good + bytes(2 * 10**6))), 413, "the limit is 1,000,000"),
        (post(url, ("bomb.png", encoded((9000, 9000), "png"))), 413, "over 64,000,000 pixels"),
        (post(url, ("thin.png", encoded((70_000, 1), "png"))), 413, "a side of over 65,535"),
        (post(url, ("deep.tif", encoded((6000, 6000), "tiff", "I;16", compression="tiff_lzw"))), 413, "kind of TIFF"),
        (post(url, ("a.ico", encoded((16, 16), "ico", "RGB"))), 415, "is ICO"),
        (post(url, ("a.eps", encoded((8, 8), "eps", "L"))), 415, "is EPS"),
        (post(url, *[images[0]] * 65), 413, "65 images"),
        (post(url, images[0], corrections='{"is_rde": 1}'), 422, "Did you mean 'is_red'"),
        (post(url, images[0], corrections="is_red=1"), 422, "not JSON"),
        (post(url, images[0], corrections="[{}, {}]"), 422, "a list of 1"),
        (post(url, images[0], correction="{}"), 422, "Not understood: correction"),
        (post(url, images[0], corrections=["{}", "{}"]), 422, "Not understood: corrections"),
        (post(url, images[0], use="overide"), 422, "Did you mean 'override'"),
        (post(url, images[0], explain="perhaps"), 422, "explain:"),
        (requests.post(f"{url}/predict", good, timeout=60), 422, "curl -F"),
    ]
    for response, status, text in cases:
        assert response.status_code == status, response.text
        assert text in response.json()["detail"]
    head = b'--b\r\nContent-Disposition: form-data; name="images"; filename="a"\r\n\r\n'
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    assert (
        requests.post(f"{url}/predict", iter([head, bytes(11 * 10**5)]), headers=headers, timeout=60).status_code == 413
    )
    assert post(url, images[0]).ok


def test_it_opens_nothing_that_a_request_names(url, images):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for name in (str(images[0]), f"http://127.0.0.1:{listener.getsockname()[1]}/a.jpg"):
            as_json = requests.post(f"{url}/predict", json={"images": [name]}, timeout=60)
            assert {reply.status_code for reply in (post(url, images=name), post(url, (name, name)), as_json)} == {422}
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_stalled_uploads_shut_nobody_out_and_end_at_the_time_limit(url, images):
    with ExitStack() as stack:
        address = "127.0.0.1", int(url.rpartition(":")[2])
        held = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(MOST_REQUESTS + 1)]
        for connection in held:
            connection.sendall(
                b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Type: multipart/form-data; boundary=b\r\n"
                b"Content-Length: 9\r\n\r\n"
            )
        assert requests.get(f"{url}/health", timeout=60).json() == {"status": "ok"}
        assert post(url, images[0]).ok
        for connection in held:
            answer = connection.makefile("rb").read()  # to its end, so the server has closed it
            assert answer.startswith(b"HTTP/1.1 408")
            assert b"over 4 seconds" in answer


def test_it_describes_itself_and_its_page_loads_nothing_from_elsewhere(url, images):
    about = requests.get(f"{url}/model", timeout=60).json()
    assert about["classes"] == sorted(toy.CLASSES)
    assert about["limits"]["bytes"] == 10**6
    described = requests.get(f"{url}/openapi.json", timeout=60).json()["components"]["schemas"]["PredictionResponse"]
    assert described["properties"].keys() == {"image", *ImageResult.__annotations__}
    assert post(url, images[0], corrections='{"is_red": true}').json()[0].keys() <= described["properties"].keys()
    links = re.findall(r'(?:src|href)="([^"]+)"', requests.get(url, timeout=60).text)
    assert links
    assert all(link.startswith("/") and requests.get(url + link, timeout=60).ok for link in links)
    with pytest.raises(UserError, match="Cannot listen"):
        cbm_jobs.serve("nowhere", port=int(url.rpartition(":")[2]))


@pytest.mark.full
def test_evidence_and_models_without_concepts_answer_as_predict_does(data, run, images, tmp_path):
    toy.train_here(toy.config("baseline", {"epochs": 1}), data, tmp_path)
    for folder, use, corrections in [(run, "evidence", {"is_red": 1}), (tmp_path, "override", {})]:
        served = ServedModel(folder, use)
        pixels = served.read_upload("", images[1].read_bytes())
        (found,) = served.predict([ImageRequest(pixels, served.create_query(corrections))])
        (expected,) = cbm_jobs.predict(folder, images[1], corrections, use=use, explain=bool(corrections), quiet=True)
        assert_same({"image": str(images[1]), **found}, expected)
    with pytest.raises(UserError, match="nothing to correct"):
        served.create_query({"is_red": 1})


def test_waiting_jobs_share_a_batch_and_a_failed_batch_fails_only_its_own():
    batches = []
    may_go = threading.Event()

    def work(jobs):
        may_go.wait(30)
        batches.append(jobs)
        return [12 // job for job in jobs]

    async def main():
        batcher = Batcher(work, 3, 1)
        first = []
        for job in (0, 6):
            first.append(asyncio.create_task(batcher.run([job])))
            await asyncio.sleep(0.05)
        others = [asyncio.create_task(batcher.run(jobs)) for jobs in ([1], [2], [3, 4])]
        await asyncio.sleep(0)
        may_go.set()
        return await asyncio.gather(*first, *others, return_exceptions=True)

    failure, *answers = asyncio.run(main())
    assert isinstance(failure, ZeroDivisionError)
    assert answers == [[2], [12], [6], [4, 3]]
    assert sorted(batches) == [[0], [1, 2, 3], [4], [6]]


def registered(run, client):
    """Upload the run to MLflow, register its model, and return the model's address."""
    import mlflow

    cbm_jobs.deliver([run], quiet=True)
    identity = json.loads((run / "run.json").read_text())["id"]
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    (tracked,) = client.search_runs(experiments, f"tags.`cbm.run_id` = '{identity}'")
    return f"models:/colours/{mlflow.register_model(f'runs:/{tracked.info.run_id}/model', 'colours').version}"


@pytest.mark.full
def test_mlflows_registry_takes_the_model_and_runs_it(run, images, client):
    import mlflow

    model = mlflow.pyfunc.load_model(registered(run, client))
    assert model.metadata.signature.inputs.input_names() == ["image", "corrections", "use"]
    texts = ['{"is_red": null}', *map(json.dumps, CORRECTIONS[1:])]
    found = model.predict(pd.DataFrame({"image": [image.read_bytes() for image in images[:3]], "corrections": texts}))
    for row, image, corrections in zip(found.to_dict("records"), images, CORRECTIONS, strict=False):
        (expected,) = cbm_jobs.predict(run, image, answers=corrections, quiet=True)
        assert row["label"] == expected["label"]
        assert row["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-4)
        assert row["concepts"]["tone=cold"] == pytest.approx(expected["concepts"]["tone"]["cold"], abs=1e-4)
    with pytest.raises(mlflow.MlflowException, match="not an image"):
        model.predict(pd.DataFrame({"image": [bytes(images[0])]}))


@pytest.mark.full
def test_mlflow_models_serve(run, images, client):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["mlflow", "models", "serve", "-m", registered(run, client), "--env-manager", "local", "-p", str(port)]
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as server:
        try:
            next(line for line in server.stderr if "Uvicorn running" in line)
            records = [{"image": base64.b64encode(image.read_bytes()).decode()} for image in images]

            def send(rows):
                return requests.post(
                    f"http://127.0.0.1:{port}/invocations", json={"dataframe_records": rows}, timeout=60
                )

            assert [row["label"] for row in send(records).json()["predictions"]] == load_model(run)(images).labels
            assert send([{"image": "bm90aGluZw=="}]).status_code == 400
        finally:
            os.killpg(server.pid, signal.SIGTERM)
