"""An imitation of an S3 server on another machine: it answers late, and takes almost none of this machine's time.

It keeps small objects, such as locks, and discards the content of large ones. Nothing is checked.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from email.utils import formatdate
from hashlib import md5
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LARGEST_KEPT = 2**16


@contextmanager
def s3_sink(latency_seconds: float) -> Iterator[str]:
    """Run the server on loopback during the block, and yield its URL. Every answer is `latency_seconds` late."""
    objects: dict[str, bytes] = {}

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle_expect_100(self) -> bool:
            time.sleep(latency_seconds)
            return super().handle_expect_100()

        def log_message(self, *_: object) -> None:
            pass

        def tag(self) -> str:
            return md5(objects[self.path]).hexdigest() if self.path in objects else ""

        def answer(self, status: int, content: bytes = b"") -> None:
            time.sleep(latency_seconds)
            self.send_response(status)
            for name, value in {"Content-Length": len(content), "ETag": self.tag()}.items():
                self.send_header(name, str(value))
            self.send_header("Last-Modified", formatdate(usegmt=True))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        def do_GET(self) -> None:
            if "?" in self.path:  # a listing
                self.answer(200, b"<ListBucketResult/>")
            else:
                self.answer(200 if self.path in objects else 404, objects.get(self.path, b""))

        do_HEAD = do_GET

        def do_PUT(self) -> None:
            size = int(self.headers["Content-Length"])
            for start in range(0, size, 4 * LARGEST_KEPT):
                content = self.rfile.read(min(4 * LARGEST_KEPT, size - start))
            wanted_tag = "" if "If-None-Match" in self.headers else self.headers.get("If-Match", self.tag())
            if is_allowed := wanted_tag == self.tag():
                objects[self.path] = content if 0 < size <= LARGEST_KEPT else b""
            self.answer(200 if is_allowed else 412)

        def do_DELETE(self) -> None:
            objects.pop(self.path, None)
            self.answer(204)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
