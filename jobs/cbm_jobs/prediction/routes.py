"""The server's routes. A request holds its images' bytes, and nothing in it is ever taken for a path or a URL."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from typing import Annotated, Any

from fastapi import FastAPI, File, Form, Request, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel, Field
from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from cbm_core.errors import CbmError, UserError, short_list
from cbm_core.images.uploads import MOST_PIXELS, RequestRefused
from cbm_core.machine import compute_threads, usable_cores
from cbm_jobs.prediction.batching import Batcher
from cbm_jobs.prediction.served_model import ImageRequest, ServedModel

MOST_IMAGES = 64  # in a request
MOST_REQUESTS = 128  # at once. Further ones are told to try again, so that they cannot fill the memory
MOST_DECODERS = 4  # each may hold an image of the largest size
FORM_OPTIONS = ("corrections", "use", "explain")
ABOUT_CORRECTIONS = (
    'JSON: {"concept or group": value} for all the images, or a list with one for each. A value may be "can\'t tell".'
)
HOW_TO_SEND = "Upload each image's bytes as a file in the form field `images`, as with curl -F images=@photo.jpg."


class PredictionResponse(BaseModel):
    """The result for one image, as `cbm predict --json` gives it. A key that does not apply is left out."""

    image: str = Field(description="The upload's file name.")
    label: str | float | None = Field(
        None, description="The likeliest class or the real value, or null if it abstains."
    )
    unfamiliar: bool | None = Field(None, description="The image is unlike the training images, so trust nothing here.")
    unfamiliarity: float | None = Field(None, description="The score behind `unfamiliar`, which is true above 0.")
    abstains: bool | None = Field(None, description="With --min-accuracy: the model is too unsure to give a label.")
    probabilities: dict[str, float] | None = Field(None, description="Each class's probability, likeliest first.")
    concepts: dict[str, float | dict[str, float]] | None = Field(None, description="Probabilities, or real values.")
    model_labelled: list[str] | None = Field(None, description="The concepts that were learnt from a model's labels.")
    uncorrected: dict[str, Any] | None = Field(None, description="The prediction without the corrections.")
    contributions: dict[str, float] | None = Field(None, description="How far each concept moves the score.")
    counts_as: dict[str, float | dict[str, float]] | None = Field(
        None, description="How the label head reads each concept, from 0 for a typical no to 1 for a typical yes."
    )
    check_next: str | None = Field(None, description="The concept whose answer should tell most.")
    answers: dict[str, Any] | None = Field(None, description="The corrections as they were read.")
    ask_next: str | None = Field(None, description="The group of concepts to ask about, if any is left.")
    sure_enough: bool | None = Field(None, description="Whether to stop asking.")


class ErrorResponse(BaseModel):
    """Why a request was refused."""

    detail: str


def _error_response(status: int, detail: str) -> JSONResponse:
    """Return an error with this HTTP status. A 503 also tells the client when to try again."""
    return JSONResponse({"detail": detail}, status, {"Retry-After": "1"} if status == 503 else None)


class _RequestLimits:
    """Middleware that refuses a request before its body is read, if it is too large or too many are waiting.

    Starlette's middleware stops a large body that does not state its length.
    """

    def __init__(self, app: ASGIApp, most_bytes: int) -> None:
        self.app = RequestBodyLimitMiddleware(app, most_bytes)
        self.most_bytes = most_bytes
        self.requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":  # a busy server is still healthy
            await self.app(scope, receive, send)
        elif (size := int(Headers(scope=scope).get("content-length", 0))) > self.most_bytes:
            text = (
                f"The request has {size:,} bytes, and the limit is {self.most_bytes:,}. Send fewer or smaller images."
            )
            await _error_response(413, text)(scope, receive, send)
        elif self.requests >= MOST_REQUESTS:
            await _error_response(503, f"{MOST_REQUESTS} requests are waiting. Try again.")(scope, receive, send)
        else:
            self.requests += 1
            try:
                await self.app(scope, receive, send)
            finally:
                self.requests -= 1


def create_app(served: ServedModel, batch_size: int, most_bytes: int) -> FastAPI:
    """Create the web application.

    Args:
        served: The model that answers.
        batch_size: The most images in one forward pass.
        most_bytes: The size of the largest request.
    """
    limits = {"bytes": most_bytes, "images": MOST_IMAGES, "pixels": MOST_PIXELS, "requests": MOST_REQUESTS}
    about = f"A request may have {most_bytes:,} bytes and {MOST_IMAGES} images, and an image {MOST_PIXELS:,} pixels."
    app: FastAPI = FastAPIOffline(
        title=served.name,
        description=f"{about} {served.model.schema.labelling_note or ''}",
        version=metadata.version("cbm-tram"),
        redoc_url=None,
    )
    app.add_middleware(_RequestLimits, most_bytes=most_bytes)
    batcher = Batcher(partial(served.predict, full_batch=batch_size), batch_size, compute_threads(usable_cores()))
    decoders = ThreadPoolExecutor(min(MOST_DECODERS, usable_cores()), "decoder")

    @app.exception_handler(CbmError)
    async def refuse(_: Request, error: CbmError) -> JSONResponse:
        """Turn an error of ours into a response with its message."""
        if isinstance(error, RequestRefused):
            return _error_response(error.status, str(error))
        return _error_response(422 if isinstance(error, UserError) else 500, str(error))

    @app.exception_handler(RequestValidationError)
    async def refuse_form(_: Request, error: RequestValidationError) -> JSONResponse:
        """Turn the first mistake in a request's form into a response that says how to fix it."""
        mistake = error.errors()[0]
        field = mistake["loc"][1] if len(mistake["loc"]) > 1 else "images"
        return _error_response(422, HOW_TO_SEND if field == "images" else f"{field}: {mistake['msg']}.")

    errors: dict[int | str, Any] = {status: {"model": ErrorResponse} for status in (413, 415, 422, 503)}

    @app.post("/predict", response_model=list[PredictionResponse], responses=errors)
    async def predict(
        request: Request,
        images: Annotated[list[UploadFile], File(json_schema_extra={"items": {"type": "string", "format": "binary"}})],
        corrections: Annotated[str, Form(description=ABOUT_CORRECTIONS)] = "{}",
        use: Annotated[
            str, Form(description='"evidence" weighs them against the image. "override" asks what if.')
        ] = "",
        explain: Annotated[bool, Form(description="Add the contributions, and the concept to check next.")] = True,
    ) -> JSONResponse:
        """Predict for each image, and return the results in the same order."""
        await _check_field_names(request)
        if len(images) > MOST_IMAGES:
            raise RequestRefused(413, f"The request has {len(images):,} images, and the limit is {MOST_IMAGES}.")
        names = [image.filename or str(position) for position, image in enumerate(images)]

        def decode() -> list[ImageRequest]:
            """Parse the corrections and read the images. This runs on a decoder's thread."""
            queries = served.parse_queries(corrections, len(images), use, explain)
            return [
                ImageRequest(served.read_upload(name, image.file.read()), query)
                for name, image, query in zip(names, images, queries, strict=True)
            ]

        results = await batcher.run(await asyncio.get_running_loop().run_in_executor(decoders, decode))
        return JSONResponse([{"image": name, **result} for name, result in zip(names, results, strict=True)])

    @app.get("/model")
    async def model() -> dict[str, Any]:
        """Describe the model's classes and concepts, and the server's limits."""
        return {**served.describe(), "limits": limits}

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, str]:
        """Say that the server is ready. It starts to answer only after the model has made a prediction."""
        return {"status": "ok"}

    @app.get("/", include_in_schema=False)
    async def home() -> RedirectResponse:
        """Lead to the page on which the routes can be tried."""
        return RedirectResponse("docs")

    return app


async def _check_field_names(request: Request) -> None:
    """Raise if a request has a query parameter, an unknown form field, or an option more than once."""
    counts = Counter(name for name, _ in (await request.form()).multi_items() if name != "images")
    wrong = [*request.query_params, *(name for name, count in counts.items() if name not in FORM_OPTIONS or count > 1)]
    if wrong:
        raise UserError(
            f"Not understood: {short_list(wrong)}. The form has images, and once each {', '.join(FORM_OPTIONS)}."
        )
