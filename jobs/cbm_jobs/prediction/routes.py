"""The server's routes. A request holds its images' bytes, and nothing in it is ever taken for a path or a URL."""

from collections import Counter
from importlib import metadata
from typing import Annotated, Any

from fastapi import FastAPI, File, Form, Request, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel, Field

from cbm_core.errors import CbmError, UserError, short_list
from cbm_core.images.uploads import MOST_PIXELS, RequestRefused
from cbm_jobs.prediction.answering import Answerer, Upload
from cbm_jobs.prediction.request_limits import MOST_REQUESTS, RequestLimits, error_response
from cbm_jobs.prediction.served_model import ServedModel

MOST_IMAGES = 64  # in a request
UPLOAD_SECONDS = 60
FORM_OPTIONS = ("corrections", "use", "explain")
ABOUT_CORRECTIONS = (
    'JSON: {"concept or group": value} for all the images, or a list with one for each. A value may be "can\'t tell".'
)
HOW_TO_SEND = "Upload each image's bytes as a file in the form field `images`, as with curl -F images=@photo.jpg."


class PredictionResponse(BaseModel):
    """The result for one image, as `cbm predict --json` gives it. A key that does not apply is left out."""

    image: str = Field(description="The upload's file name.")
    label: str | list[str] | float | None = Field(
        None, description="The likeliest class, the present findings or the real value, or null if it abstains."
    )
    unfamiliar: bool | None = Field(None, description="The image is unlike the training images, so trust nothing here.")
    unfamiliarity: float | None = Field(None, description="The score behind `unfamiliar`, which is true above 0.")
    abstains: bool | None = Field(None, description="With --min-accuracy: the model is too unsure to give a label.")
    probabilities: dict[str, float] | None = Field(None, description="By class or finding, the likeliest first.")
    concepts: dict[str, float | dict[str, float]] | None = Field(None, description="Probabilities, or real values.")
    parts: dict[str, dict[str, bool | float | None]] | None = Field(
        None, description="For each part: `visible`, its `probability`, and `x` and `y` as fractions of the image."
    )
    read_at: dict[str, str] | None = Field(None, description="The part at which each concept is read.")
    model_labelled: list[str] | None = Field(None, description="The concepts that were learnt from a model's labels.")
    uncorrected: dict[str, Any] | None = Field(None, description="The prediction without the corrections.")
    contributions: dict[str, float] | None = Field(None, description="How far each concept moves the score.")
    finding_contributions: dict[str, dict[str, float]] | None = Field(
        None, description="For each finding, how far each concept moves its log odds."
    )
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


def create_app(
    served: ServedModel, batch_size: int, most_bytes: int, upload_seconds: float = UPLOAD_SECONDS
) -> FastAPI:
    """Create the web application.

    Args:
        served: The model that answers.
        batch_size: The most images in one forward pass.
        most_bytes: The size of the largest request.
        upload_seconds: The time in which a request's body must arrive, and again in which its response must be read.
    """
    limits = {
        "bytes": most_bytes,
        "images": MOST_IMAGES,
        "pixels": MOST_PIXELS,
        "requests": MOST_REQUESTS,
        "upload_seconds": upload_seconds,
    }
    about = f"A request may have {most_bytes:,} bytes and {MOST_IMAGES} images, and an image {MOST_PIXELS:,} pixels."
    app: FastAPI = FastAPIOffline(
        title=served.name,
        description=f"{about} {served.model.schema.labelling_note or ''}",
        version=metadata.version("cbm-tram"),
        redoc_url=None,
    )
    app.add_middleware(RequestLimits, most_bytes=most_bytes, seconds=upload_seconds)
    answerer = Answerer(served, batch_size)

    @app.exception_handler(CbmError)
    async def refuse(_: Request, error: CbmError) -> JSONResponse:
        """Turn an error of ours into a response with its message."""
        if isinstance(error, RequestRefused):
            return error_response(error.status, str(error))
        return error_response(422 if isinstance(error, UserError) else 500, str(error))

    @app.exception_handler(RequestValidationError)
    async def refuse_form(_: Request, error: RequestValidationError) -> JSONResponse:
        """Turn the first mistake in a request's form into a response that says how to fix it."""
        mistake = error.errors()[0]
        field = mistake["loc"][1] if len(mistake["loc"]) > 1 else "images"
        return error_response(422, HOW_TO_SEND if field == "images" else f"{field}: {mistake['msg']}.")

    errors: dict[int | str, Any] = {status: {"model": ErrorResponse} for status in (408, 413, 415, 422, 503)}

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
        uploads = [Upload(image.filename or str(position), image.file) for position, image in enumerate(images)]
        results = await answerer.answer(uploads, corrections, use, explain)
        return JSONResponse([{"image": upload.name, **result} for upload, result in zip(uploads, results, strict=True)])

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
