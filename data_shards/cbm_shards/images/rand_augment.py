"""RandAugment (Cubuk et al. 2020), with torchvision's operations and magnitudes.

torchvision's and timm's versions are not used. They draw from global generators, which prevents exact resuming, and
they import PyTorch, which the decoder processes avoid.
"""

from collections.abc import Callable, Sequence

from PIL import Image, ImageEnhance, ImageOps

MOST_MAGNITUDE = 30
MOST_SHEAR, MOST_SHIFT, MOST_DEGREES, MOST_ENHANCEMENT = 0.3, 150 / 331, 30, 0.9


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


# Each takes an image and a strength from −1 to 1.
OPERATIONS: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "Identity": lambda image, _: image,
    "ShearX": lambda image, s: _affine(image, 1, s * MOST_SHEAR, 0, 0, 1, 0),
    "ShearY": lambda image, s: _affine(image, 1, 0, 0, s * MOST_SHEAR, 1, 0),
    "TranslateX": lambda image, s: _affine(image, 1, 0, -int(s * MOST_SHIFT * image.width), 0, 1, 0),
    "TranslateY": lambda image, s: _affine(image, 1, 0, 0, 0, 1, -int(s * MOST_SHIFT * image.height)),
    "Rotate": lambda image, s: image.rotate(s * MOST_DEGREES),
    "Brightness": lambda image, s: ImageEnhance.Brightness(image).enhance(1 + s * MOST_ENHANCEMENT),
    "Color": lambda image, s: ImageEnhance.Color(image).enhance(1 + s * MOST_ENHANCEMENT),
    "Contrast": lambda image, s: ImageEnhance.Contrast(image).enhance(1 + s * MOST_ENHANCEMENT),
    "Sharpness": lambda image, s: ImageEnhance.Sharpness(image).enhance(1 + s * MOST_ENHANCEMENT),
    "Posterize": lambda image, s: ImageOps.posterize(image, 8 - round(4 * abs(s))),
    "Solarize": lambda image, s: ImageOps.solarize(image, 255 * (1 - abs(s))),  # type: ignore[arg-type]
    "AutoContrast": lambda image, _: ImageOps.autocontrast(image),
    "Equalize": lambda image, _: ImageOps.equalize(image),
}


def rand_augment(image: Image.Image, draws: Sequence[Sequence[float]], magnitude: float) -> Image.Image:
    """Return `image` after one operation for each pair in `draws`, at a `magnitude` from 0 to 30.

    A pair holds two uniform numbers in [0, 1), which choose the operation and its direction.
    """
    for choice, sign in draws:
        operation = list(OPERATIONS.values())[int(choice * len(OPERATIONS))]
        image = operation(image, (1 if sign < 0.5 else -1) * magnitude / MOST_MAGNITUDE)
    return image
