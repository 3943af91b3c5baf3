"""Boxes, masks and grids on a square image. Positions are fractions of its side, as (x, y) from the top left."""

import torch
import torch.nn.functional as F
from torch import Tensor

BOX_MARGIN = 0.03
SMALLEST_BOX = 0.25


def patch_centres(side: int) -> Tensor:
    """Return (side², 2) the centres of a grid's patches, row by row."""
    steps = (torch.arange(side) + 0.5) / side
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), 2).flatten(0, 1)


def cut_out(pixels: Tensor, centre: Tensor, size: Tensor) -> Tensor:
    """Enlarge a box of each image to the image's size. Outside the image the result is 0.

    Args:
        pixels: (images, channels, side, side).
        centre: (images, 2) of each box.
        size: (images, 2) its width and height. A negative width mirrors the image.
    """
    side = pixels.shape[2]
    steps = (pixels.new_ones(side).cumsum(0) - 0.5) / side - 0.5
    x, y = (2 * (centre[:, axis, None] + size[:, axis, None] * steps) - 1 for axis in range(2))
    grid = torch.stack([x[:, None].expand(-1, side, -1), y[:, :, None].expand(-1, -1, side)], 3)
    return F.grid_sample(pixels, grid, "bicubic", align_corners=False)


def strongest_region(logits: Tensor) -> Tensor:
    """Return 1 for the connected patches around the highest of the (images, 1, side, side) `logits`, and 0 elsewhere.

    Only patches with a logit above 0 join it. So another animal in the background is left out.
    """
    smooth = F.avg_pool2d(logits, 3, 1, 1, count_include_pad=False)
    start = (smooth == smooth.amax((2, 3), keepdim=True)).to(logits.dtype)
    allowed = torch.maximum((logits > 0).to(logits.dtype), start)
    region = F.max_pool2d(start, 3, 1, 1) * allowed
    for _ in range(2 * logits.shape[2]):  # from corner to corner. It is a fixed number, so that it can be exported
        region = torch.maximum(F.max_pool2d(region, (3, 1), 1, (1, 0)), F.max_pool2d(region, (1, 3), 1, (0, 1)))
        region = region * allowed
    return region


def square_around(region: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centre and the size, (images, 2) each, of a square inside the image that holds the `region`."""
    side = region.shape[2]
    is_used = torch.stack([region[:, 0].amax(1), region[:, 0].amax(2)], 1) > 0  # (images, 2, side)
    ends = region.new_ones(side).cumsum(0) / side
    low = (torch.where(is_used, ends - 1 / side, 1).amin(2) - BOX_MARGIN).clamp(min=0)
    high = (torch.where(is_used, ends, 0).amax(2) + BOX_MARGIN).clamp(max=1)
    size = (high - low).amax(1, keepdim=True).clamp(min=SMALLEST_BOX).expand(-1, 2)
    return torch.minimum(torch.maximum((low + high) / 2, size / 2), 1 - size / 2), size
