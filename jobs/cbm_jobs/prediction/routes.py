"""The server's routes. A request holds its images' bytes, and nothing in it is ever taken for a path or a URL."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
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

from cbm_core.errors import CbmError, UserError, some
from cbm_core.images.uploads import MOST_PIXELS, Refused
from cbm_core.machine import compute_threads, usable_cores
from cbm_jobs.prediction.batching import Batcher
from cbm_jobs.prediction.served_model import Case, ServedModel

MOST_IMAGES = 64  # in a request
MOST_REQUESTS = 128  # at once. More are told to come back, so that they cannot fill the memory
MOST_DECODERS = 4  # each may hold an image of the largest size
OPTIONS = ("corrections", "use", "explain")
ABOUT_CORRECTIONS = (
    'JSON: {"concept or group": value} for all the images, or a list with one for each. A value may be "can\'t tell".'
)
HOW_TO_SEND = "Upload each image's bytes as a file in the form field `images`, as with curl -F images=@photo.jpg."


class Prediction(BaseModel):
    """As `cbm predict --json` gives it. A key that does not apply is left out."""

    image: str = Field(description="The upload's file name.")
    label: str | float | None = Field(None, description="The likeliest class, or the real value.")
    probabilities: dict[str, float] | None = Field(None, description="Each class's, the likeliest first.")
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


class Fault(BaseModel):
    detail: str


def _fault(status: int, detail: str) -> JSONResponse:
    return JSONResponse({"detail": detail}, status, {"Retry-After": "1"} if status == 503 else None)


class _Limits:
    """Refuses a request before its body is read. Starlette stops a body that does not state its length."""

    def __init__(self, app: ASGIApp, most_bytes: int) -> None:
        self.app, self.most_bytes, self.requests = RequestBodyLimitMiddleware(app, most_bytes), most_bytes, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":  # a busy server is still healthy
            await self.app(scope, receive, send)
        elif (size := int(Headers(scope=scope).get("content-length", 0))) > self.most_bytes:
            text = (
                f"The request has {size:,} bytes, and the limit is {self.most_bytes:,}. Send fewer or smaller images."
            )
            await _fault(413, text)(scope, receive, send)
        elif self.requests >= MOST_REQUESTS:
            await _fault(503, f"{MOST_REQUESTS} requests are waiting. Try again.")(scope, receive, send)
        else:
            self.requests += 1
            try:
                await self.app(scope, receive, send)
            finally:
                self.requests -= 1


def create_app(served: ServedModel, batch_size: int, most_bytes: int) -> FastAPI:
    limits = {"bytes": most_bytes, "images": MOST_IMAGES, "pixels": MOST_PIXELS, "requests": MOST_REQUESTS}
    about = f"A request may have {most_bytes:,} bytes and {MOST_IMAGES} images, and an image {MOST_PIXELS:,} pixels."
    app: FastAPI = FastAPIOffline(
        title=served.name,
        description=f"{about} {served.model.schema.labelling_note or ''}",
        version=metadata.version("cbm-tram"),
        redoc_url=None,
    )
    app.add_middleware(_Limits, most_bytes=most_bytes)
    batcher = Batcher(served.answer, batch_size, compute_threads(usable_cores()))
    decoders = ThreadPoolExecutor(min(MOST_DECODERS, usable_cores()), "decoder")

    @app.exception_handler(CbmError)
    async def refuse(_: Request, error: CbmError) -> JSONResponse:
        return _fault(getattr(error, "status", 422 if isinstance(error, UserError) else 500), str(error))

    @app.exception_handler(RequestValidationError)
    async def refuse_form(_: Request, error: RequestValidationError) -> JSONResponse:
        field, text = next((own["loc"][1:2], own["msg"]) for own in error.errors())
        return _fault(422, HOW_TO_SEND if field in ((), ("images",)) else f"{field[0]}: {text}.")

    faults: dict[int | str, Any] = {status: {"model": Fault} for status in (413, 415, 422, 503)}

    @app.post("/predict", response_model=list[Prediction], responses=faults)
    async def predict(
        request: Request,
        images: Annotated[list[UploadFile], File(json_schema_extra={"items": {"type": "string", "format": "binary"}})],
        corrections: Annotated[str, Form(description=ABOUT_CORRECTIONS)] = "{}",
        use: Annotated[
            str, Form(description='"evidence" weighs them against the image. "override" asks what if.')
        ] = "",
        explain: Annotated[bool, Form(description="Add the contributions, and the concept to check next.")] = True,
    ) -> JSONResponse:
        """A result for each image, in their order."""
        fields = Counter(name for name, _ in (await request.form()).multi_items() if name != "images")
        if odd := [*request.query_params, *(name for name, count in fields.items() if count > (name in OPTIONS))]:
            raise UserError(f"Not understood: {some(odd)}. The form has images, and once each {', '.join(OPTIONS)}.")
        if len(images) > MOST_IMAGES:
            raise Refused(413, f"The request has {len(images):,} images, and the limit is {MOST_IMAGES}.")
        names = [image.filename or str(n) for n, image in enumerate(images)]

        def cases() -> list[Case]:
            each = zip(names, images, served.said(corrections, len(images), use), strict=True)
            return [Case(served.pixels(name, image.file.read()), said, explain) for name, image, said in each]

        results = await batcher.run(await asyncio.get_running_loop().run_in_executor(decoders, cases))
        return JSONResponse([{"image": name, **result} for name, result in zip(names, results, strict=True)])

    @app.get("/model")
    async def model() -> dict[str, Any]:
        """Its classes and concepts, and the server's limits."""
        return {**served.description(), "limits": limits}

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, str]:
        """It answers only once the model has made a prediction."""
        return {"status": "ok"}

    @app.get("/", include_in_schema=False)
    async def home() -> RedirectResponse:
        return RedirectResponse("docs")

    return app
