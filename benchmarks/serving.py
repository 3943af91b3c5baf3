"""Measures the images per second of `cbm serve`, as a share of the bare forward pass's.

The clients share this machine's cores with the server.

Run: python benchmarks/serving.py RUN IMAGES
"""

import argparse
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import torch
from timing import format_median, format_ratio, seconds_taken, take_turns
from urllib3 import encode_multipart_formdata

from cbm_core import load_model
from cbm_core.allocator import keep_freed_memory
from cbm_jobs.prediction.image_batches import move_to_fastest_device
from cbm_jobs.prediction.image_files import find_images

BATCH_SIZES = (1, 4, 8, 16, 64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a finished run")
    parser.add_argument("images", help="a folder")
    parser.add_argument("--count", type=int, default=192, help="images in a turn")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    keep_freed_memory()
    files = find_images(arguments.images)[0][: arguments.count]
    model = load_model(arguments.run)
    move_to_fastest_device(model, with_heads=True)
    side = model.config.image_size
    device = model.predictor.encoder.pixel_mean.device
    pixels = torch.rand(len(files), 3, side, side, device=device)

    @torch.no_grad()
    def forward(size: int) -> None:
        torch.cat([model.predictor.encoder(batch) for batch in pixels.split(size)]).cpu()

    forward(BATCH_SIZES[-1])
    best_batch_size = min(BATCH_SIZES, key=lambda size: seconds_taken(partial(forward, size)))
    command = [sys.executable, "-m", "cbm_jobs", "serve", arguments.run, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r"127.0.0.1:(\d+)", line)))

            def post_all(bodies: list[tuple[bytes, str]]) -> None:
                with closing(HTTPConnection("127.0.0.1", port)) as connection:
                    for body, kind in bodies:
                        connection.request("POST", "/predict", body, {"Content-Type": kind})
                        assert "label" in json.load(connection.getresponse())[0]

            def time_requests(bodies: list[tuple[bytes, str]], clients: int) -> float:
                with ThreadPoolExecutor(clients) as pool:
                    return seconds_taken(lambda: list(pool.map(post_all, (bodies[n::clients] for n in range(clients)))))

            def request_bodies(explain: str) -> list[tuple[bytes, str]]:
                forms = ({"images": ("image", Path(name).read_bytes()), "explain": explain} for name in files)
                return list(map(encode_multipart_formdata, forms))

            measures = {
                "bare": partial(seconds_taken, partial(forward, best_batch_size)),
                f"{arguments.clients} clients": partial(time_requests, request_bodies("true"), arguments.clients),
                f"{arguments.clients} clients, explain=false": partial(
                    time_requests, request_bodies("false"), arguments.clients
                ),
                "1 client": partial(time_requests, request_bodies("true"), 1),
            }
            times = take_turns(measures, arguments.repeats)
        finally:
            server.terminate()
    print(f"The bare forward pass is fastest in batches of {best_batch_size}. Each request has one image.")
    for name, measured in times.items():
        rate = format_median([len(files) / taken for taken in measured])
        print(f"{name}: {rate} images/s, {format_ratio(times['bare'], measured)} of bare")


if __name__ == "__main__":
    main()
