"""`cbm serve`."""

import ipaddress
import socket
from contextlib import suppress
from typing import Annotated

import uvicorn

from cbm_core.answers.answer_file import weak_answer_model_warning
from cbm_core.answers.evidence import USES
from cbm_core.errors import UserError, check_choice
from cbm_core.events import Notice
from cbm_core.saved.run_address import find_run
from cbm_jobs.common.parameter_types import AnswerUse, Port, RunPath, Share, Shown
from cbm_jobs.common.terminal import terminal
from cbm_jobs.prediction.routes import UPLOAD_SECONDS, create_app
from cbm_jobs.prediction.served_model import ServedModel

BATCH_SIZE = {"cpu": 4, "cuda": 64}  # a CPU is fastest on a batch that fits its cache
SECONDS_TO_FINISH = 20  # for the requests in progress, when the server is asked to stop


def serve(
    run: RunPath,
    *,
    host: Annotated[str, Shown("ADDRESS")] = "127.0.0.1",
    port: Port = 8000,
    use: AnswerUse | None = None,
    min_accuracy: Share | None = None,
    batch_size: int | None = None,
    max_mb: Annotated[float, Shown("MB")] = 32,
    upload_seconds: Annotated[float, Shown("SECONDS")] = UPLOAD_SECONDS,
    quiet: bool = False,
) -> None:
    """Answer HTTP requests with a run's model, until the process is interrupted.

    Args:
        run: A finished run's folder, a sweep's folder for its winner, or an MLflow address such as models:/birds/1.
        host: The address to listen on. 0.0.0.0 lets in other machines. There is no login.
        port: The port to listen on. 0 takes a free one.
        use: How corrections count, unless a request says otherwise. By default they are evidence.
        min_accuracy: Give a label only where the model is sure enough that at least this share of its labels is right.
        batch_size: The most images in one forward pass. By default 4, or 64 on a GPU.
        max_mb: The size of the largest request, in megabytes.
        upload_seconds: The time in which a request's body must arrive, and again in which its response must be read. By
            default 60.
        quiet: Print only warnings.

    Raises:
        UserError: If the port is taken, or the run has no finished model.
    """
    run = find_run(run)
    check_choice("--use", use or "evidence", USES)
    if (batch_size is not None and batch_size < 1) or not 0 < max_mb < 1e6 or not 0 < upload_seconds < 1e6:
        raise UserError("--batch-size, --max-mb and --upload-seconds must be above 0.")
    with _bind_socket(host, port) as listener, terminal(quiet) as emit:
        served = ServedModel(run, use, min_accuracy)
        device = served.model.device.type
        app = create_app(served, batch_size or BATCH_SIZE[device], round(max_mb * 1e6), upload_seconds)
        config = uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=SECONDS_TO_FINISH)
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            emit(Notice(f"Anyone who can reach {address} can use the model: there is no login.", warning=True))
        if note := served.model.schema.labelling_note:
            emit(Notice(note))
        if served.engine.evidence and (notice := weak_answer_model_warning(served.engine.evidence.model, run)):
            emit(Notice(notice, warning=True))
        if served.promise:
            emit(Notice(served.promise.sentence))
        listener.listen()
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        emit(Notice(f"Serving {served.name} at {url} on the {device}. Try it at {url}/docs. Ctrl-C stops it."))
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _bind_socket(host: str, port: int) -> socket.socket:
    """Return a socket that holds the port but does not listen yet, so that a taken port is found before loading."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Choose another with --port.") from None
    return listener
