"""`gcs_server.py PORT`: an emulator of Cloud Storage with the buckets `lab` and `lax`.

The emulator ignores generations. For `lab` this adds what Google documents of them, and `lax` stays as it is.
"""

import sys
from contextlib import suppress
from http import HTTPStatus

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import buckets, objects


def with_generations(handler):
    """Wrap an emulator's `handler` so that it respects conditions on an object's generation."""

    def handle(request, response, storage):
        bucket, live = request.params["bucket_name"], "0"
        with suppress(NotFound):
            name = request.params.get("object_id") or request.query.get("name", [None])[0]
            live = storage.get_file_obj(bucket, name or request.data.get("meta", request.data)["name"])["generation"]
        if bucket == "lab" and request.query.get("ifGenerationMatch", [live]) != [live]:
            response.status = HTTPStatus.PRECONDITION_FAILED
        elif request.query.get("generation", [live]) != [live]:
            response.status = HTTPStatus.NOT_FOUND
        else:
            response["X-Goog-Generation"] = live
            handler(request, response, storage)

    return handle


def whole_parts_only(request, response, storage):
    """Accept a part of an upload only if it is complete. The emulator would keep a cut part, and refuse its retry."""
    if len(request.data or b"") == int(request.get_header("Content-Length", 0)):
        objects.upload_partial(request, response, storage)


for _, handlers in server.HANDLERS:
    for method, handler in handlers.items():
        if handler in (objects.insert, objects.download, objects.delete):
            handlers[method] = with_generations(handler)
        elif handler is objects.upload_partial:
            handlers[method] = whole_parts_only
emulator = server.Server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="lab")
buckets.create_bucket("lax", emulator._storage)
emulator.run()
