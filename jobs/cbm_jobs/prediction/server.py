"""`cbm serve`."""

import ipaddress
import socket
from contextlib import suppress

import uvicorn

from cbm_core.answers.answer_file import answer_model_notice
from cbm_core.answers.uses import USES
from cbm_core.errors import UserError, check_choice
from cbm_core.events import Notice
from cbm_core.saved.run_address import find_run
from cbm_jobs.common.parameter_types import Port, RunPath
from cbm_jobs.common.terminal import terminal
from cbm_jobs.prediction.routes import create_app
from cbm_jobs.prediction.served_model import ServedModel

BATCH_SIZE = {"cpu": 4, "cuda": 64}  # a CPU is fastest on what its cache holds
SECONDS_TO_FINISH = 20  # for the requests in hand, when it is asked to end


def serve(
    run: RunPath,
    *,
    host: str = "127.0.0.1",
    port: Port = 8000,
    use: str | None = None,
    batch_size: int | None = None,
    max_mb: float = 32,
    quiet: bool = False,
) -> None:
    """Answer HTTP requests with a run's model until interrupted. Port 0 takes a free one.

    `use` is how a request's corrections count unless it says otherwise: as "evidence", the default, or as an
    "override". `batch_size` is the most images in one forward pass, and `max_mb` the largest request.
    """
    run = find_run(run)
    check_choice("--use", use or "evidence", USES)
    if (batch_size is not None and batch_size < 1) or not 0 < max_mb < 1e6:
        raise UserError("--batch-size and --max-mb must be above 0.")
    with _bound(host, port) as listener, terminal(quiet) as emit:
        served = ServedModel(run, use)
        app = create_app(served, batch_size or BATCH_SIZE[served.device.type], round(max_mb * 1e6))
        config = uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=SECONDS_TO_FINISH)
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            emit(Notice(f"Anyone who can reach {address} can use the model: there is no login.", warning=True))
        if note := served.model.schema.labelling_note:
            emit(Notice(note))
        if served.evidence and (notice := answer_model_notice(served.evidence.model, run)):
            emit(Notice(notice, warning=True))
        listener.listen()
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        emit(
            Notice(
                f"Serving {served.name} at {url} on the {served.device.type}. Try it at {url}/docs. Ctrl-C stops it."
            )
        )
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    """It does not listen until the model is loaded."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Choose another with --port.") from None
    return listener
