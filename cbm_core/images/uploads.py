"""Check an image that was sent to a server, before it is decoded. A small file can hold a huge image."""

from PIL import Image

from cbm_core.errors import UserError
from cbm_core.images.validation import DECODING_ERRORS, open_image
from cbm_core.images.viewing import UnusableImage

MOST_PIXELS = 64_000_000
# Pillow knows dozens more, and would hand an EPS file to Ghostscript.
FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "JPEG2000", "PPM")


class RequestRefused(UserError):
    """A request that the server rejects. `status` is the HTTP status to answer with."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def checked_upload(name: str, content: bytes) -> bytes:
    """Return the uploaded `content` unchanged, if its header shows an accepted format and size.

    Otherwise raise an error with an HTTP status. Its message calls the image `name`.
    """
    try:
        image = open_image(content)
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
    except Image.DecompressionBombError:
        raise RequestRefused(413, f"{name} has over {MOST_PIXELS:,} pixels. Send it smaller.") from None
    except (UnusableImage, *DECODING_ERRORS) as error:
        raise RequestRefused(422, f"{name} cannot be read: {error}.") from None
    if image.format not in FORMATS:
        raise RequestRefused(415, f"{name} is {image.format}, and the server takes {', '.join(FORMATS)}.")
    return content
