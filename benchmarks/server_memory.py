"""Measures the peak memory of `cbm serve` on Linux, under the heaviest requests that its limits allow.

`kinds` decodes each kind of image in this process, and compares the memory with what the server reserves for it.
`server` starts a server on 127.0.0.1, and sends each kind at its largest size, then floods, and then all at once.

Run: python benchmarks/server_memory.py kinds
     python benchmarks/server_memory.py server RUN SCRATCH
"""

import argparse
import base64
import io
import json
import math
import os
import re
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pillow_heif
import pydicom
from numpy.typing import NDArray
from PIL import Image
from urllib3 import encode_multipart_formdata

from cbm_core.allocator import keep_freed_memory, release_freed_memory
from cbm_core.images import uploads
from cbm_core.images.inputs import model_input, read_pixels

Request = tuple[bytes, str]  # a body and its content type
MOST_BYTES = 32_000_000
TURNED = Image.Exif()
TURNED[0x0112] = 6


def pattern(side: int, channels: int, dtype: type) -> NDArray[Any]:
    """Return a picture of stripes that compresses well. A fourth channel is partly transparent."""
    stripes = (np.arange(side) // 64 % 3 * (np.iinfo(dtype).max // 2)).astype(dtype)
    row = np.stack([np.roll(stripes, 64 * channel) for channel in range(channels)], 1)
    return np.ascontiguousarray(np.broadcast_to(row, (side, side, channels)))


def by_pillow(kind: str, mode: str, side: int, **options: Any) -> bytes:
    image = Image.fromarray(pattern(side, 1, np.uint16)[..., 0] if mode == "I;16" else pattern(side, 4, np.uint8))
    image.convert(mode).save(content := io.BytesIO(), kind, exif=TURNED.tobytes(), **options)
    return content.getvalue()


def by_opencv(ending: str, channels: int, side: int) -> bytes:
    return cv2.imencode(ending, pattern(side, channels, np.uint16))[1].tobytes()


def deep_heic(side: int) -> bytes:
    image = pillow_heif.from_bytes("RGBA;16", (side, side), pattern(side, 4, np.uint16).tobytes())
    image.save(content := io.BytesIO(), chroma=444, enc_params={"preset": "ultrafast"})
    return content.getvalue()


def dicom(channels: int, syntax: pydicom.uid.UID, side: int, **tags: Any) -> bytes:
    file = pydicom.Dataset()
    file.file_meta = pydicom.FileMetaDataset()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.set_pixel_data(pattern(side, channels, np.uint16).squeeze(), "RGB" if channels > 1 else "MONOCHROME1", 16)
    file.update({"RescaleSlope": 0.5, "RescaleIntercept": -1024, **tags})
    file.compress(syntax)
    file.save_as(content := io.BytesIO(), enforce_file_format=True)
    return content.getvalue()


KINDS: dict[str, Callable[[int], bytes]] = {
    "jpeg": partial(by_pillow, "JPEG", "RGB", progressive=True, subsampling=0),
    "jpeg-cmyk": partial(by_pillow, "JPEG", "CMYK", progressive=True, subsampling=0),
    "png": partial(by_pillow, "PNG", "RGB"),
    "png-rgba": partial(by_pillow, "PNG", "RGBA"),
    "png-16-grey": partial(by_pillow, "PNG", "I;16"),
    "png-16-grey-transparent": partial(by_pillow, "PNG", "I;16", transparency=0),
    "png-16": partial(by_opencv, ".png", 3),
    "png-16-rgba": partial(by_opencv, ".png", 4),
    "tiff-rgba": partial(by_pillow, "TIFF", "RGBA", compression="tiff_adobe_deflate", strip_size=2**30),
    "tiff-16-grey": partial(by_pillow, "TIFF", "I;16", compression="tiff_adobe_deflate", strip_size=2**30),
    "tiff-16-rgba": partial(by_opencv, ".tiff", 4),
    "webp-rgba": partial(by_pillow, "WEBP", "RGBA", lossless=True, method=0),
    "bmp-1": partial(by_pillow, "BMP", "1"),
    "gif": partial(by_pillow, "GIF", "L"),
    "avif-rgba": partial(by_pillow, "AVIF", "RGBA", speed=10, subsampling="4:4:4"),
    "heic-rgba": partial(by_pillow, "HEIF", "RGBA", chroma=444, enc_params={"preset": "ultrafast"}),
    "heic-16-rgba": deep_heic,
    "jpeg2000-rgba": partial(by_pillow, "JPEG2000", "RGBA"),
    "jpeg2000-16-rgba": partial(by_opencv, ".jp2", 4),
    "dicom-grey": partial(dicom, 1, pydicom.uid.JPEG2000Lossless),
    "dicom-sigmoid": partial(
        dicom, 1, pydicom.uid.RLELossless, WindowCenter=9, WindowWidth=99, VOILUTFunction="SIGMOID"
    ),
    "dicom-colour": partial(dicom, 3, pydicom.uid.JPEG2000Lossless),
}


def memory(process: int, key: str) -> int:
    """Return the bytes of a process's resident memory: VmRSS now, or VmHWM at its peak."""
    return 1024 * int(Path(f"/proc/{process}/status").read_text().split(f"{key}:")[1].split()[0])


def reset_peak(process: int) -> None:
    Path(f"/proc/{process}/clear_refs").write_text("5")


def measure_kinds(arguments: argparse.Namespace) -> None:
    keep_freed_memory()
    pixels = arguments.side**2
    for kind in arguments.kinds:
        content = KINDS[kind](arguments.side)
        release_freed_memory()
        before = memory(os.getpid(), "VmRSS")
        reset_peak(os.getpid())
        reserved = uploads.check_upload(kind, content)
        model_input(read_pixels(content), 224, None)
        used = memory(os.getpid(), "VmHWM") - before
        print(f"{kind}: {used / pixels:.1f} bytes a pixel, and {reserved / pixels:.1f} are reserved", flush=True)


def largest(kind: str, folder: Path) -> bytes:
    """Return the largest square image of a `kind` that the server takes."""
    if not (path := folder / kind).exists():
        bytes_per_pixel = (uploads.check_upload(kind, KINDS[kind](1024)) - uploads.BYTES_FOR_STRIPS) // 1024**2
        most = min(uploads.MOST_PIXELS, (uploads.MOST_DECODING_BYTES - uploads.BYTES_FOR_STRIPS) // bytes_per_pixel)
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(KINDS[kind](math.isqrt(most)))
    return path.read_bytes()


def form(*images: bytes, **fields: str) -> Request:
    return encode_multipart_formdata([*(("images", ("image", image)) for image in images), *fields.items()])


def post(port: int, request: Request) -> int | str:
    """Send a request, and return its status."""
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        try:
            connection.request("POST", "/predict", request[0], {"Content-Type": request[1]})
            (response := connection.getresponse()).read()
        except ConnectionError:
            return "closed"
    return response.status


def measure_server(arguments: argparse.Namespace) -> None:
    huge = {kind: largest(kind, arguments.scratch) for kind in arguments.kinds}
    small = by_pillow("JPEG", "RGB", 64)
    photo = by_pillow("PNG", "RGB", 2800)
    padded = small.ljust(MOST_BYTES // 64 - 200, b"\0")  # small enough to stay in memory
    encoded = base64.b64encode(bytes(MOST_BYTES * 3 // 4 - 100)).decode()
    loads = {kind: [form(image)] for kind, image in huge.items()}
    floods = {
        "3 of the largest, padded to 32 MB": [form(huge[arguments.kinds[0]].ljust(MOST_BYTES - 500, b"\0"))] * 3,
        "4 requests of 2 images of 8 million pixels": [form(*[photo] * 2)] * 4,
        f"{arguments.requests} requests of 64 small images": [form(*[small] * 64)] * arguments.requests,
        "128 requests of 64 images and 32 MB": [form(*[padded] * 64)] * 128,
        "32 requests of 32 MB of JSON": [(json.dumps({"images": [encoded]}).encode(), "application/json")] * 32,
        "32 requests with 1 MB of corrections": [form(small, corrections=f"[{'{},' * 340_000}{{}}]")] * 32,
    }
    everything = [*loads.values(), *(requests[:2] for requests in floods.values())]
    loads |= floods | {"all at once": [request for requests in everything for request in requests]}
    loads = {name: requests for name, requests in loads.items() if re.search(arguments.only, name)}
    command = [sys.executable, "-m", "cbm_jobs", "serve", arguments.run, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ExitStack() as stalled:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r"127.0.0.1:(\d+)", line)))
            print(f"idle: {memory(server.pid, 'VmRSS') / 1e9:.2f} GB", flush=True)
            for name, requests in loads.items():
                reset_peak(server.pid)
                if name == "all at once":
                    body, kind = form(*[padded] * 64)
                    head = f"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}"
                    for _ in range(128):
                        connection = stalled.enter_context(socket.create_connection(("127.0.0.1", port)))
                        connection.sendall(f"{head}\r\n\r\n".encode() + body[:300_000])
                with ThreadPoolExecutor(len(requests)) as pool:
                    statuses = dict(Counter(pool.map(partial(post, port), requests)))
                print(f"{name}: {memory(server.pid, 'VmHWM') / 1e9:.2f} GB, statuses {statuses}", flush=True)
        finally:
            server.terminate()


def main() -> None:
    pillow_heif.register_heif_opener()
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    kinds = commands.add_parser("kinds")
    kinds.add_argument("--side", type=int, default=4000)
    kinds.set_defaults(measure=measure_kinds)
    server = commands.add_parser("server")
    server.add_argument("run", help="a finished run")
    server.add_argument("scratch", type=Path, help="a folder for the images")
    server.add_argument("--requests", type=int, default=128, help="how many requests of 64 small images to send")
    server.add_argument("--only", default="", help="a regular expression for the names of the loads to send")
    server.set_defaults(measure=measure_server)
    for command in (kinds, server):
        command.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    arguments = parser.parse_args()
    arguments.measure(arguments)


if __name__ == "__main__":
    main()
