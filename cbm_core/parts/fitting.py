"""Fits a `PartFinder` to a few clicked images, of which it makes many shifted, scaled and mirrored views."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.sparse.csgraph import minimum_spanning_tree
from torch import Tensor

from cbm_core.events import Emit, Progress
from cbm_core.models.solving import minimise
from cbm_core.parts.encoder import PartEncoder
from cbm_core.parts.finder import PartFinder, with_surroundings
from cbm_core.parts.geometry import cut_out, patch_centres
from cbm_core.parts.tokens import run_transformer

# The numbers were chosen on the birds' val split.
VIEWS = 60  # of each kind. Every image gets at least one
IMAGES_AT_ONCE = 8
SHARPNESS = 20  # multiplies the weights, since tokens have a length of 1
ITERATIONS = 30
OBJECT_PENALTY = 0.1
PART_PENALTY = 0.5
CLICK_SPREAD = 0.04  # the standard deviation of the target around a click
FEWEST_PARTS_TO_OUTLINE = 3
SHARE_TO_KEEP = 0.8  # of each part's clicks, which must lie in the object that is found
MOST_LENIENCE = 1  # added to the object's logits, to keep them
FOLDS = 3
NEAR = 0.1  # a part counts as found if it is this near a click
SHARE_CALLED_HIDDEN = 0.1  # at most, of the visible parts in held-out views. Real images are easier than those
LOGIT_OF_A_USUAL_PART = 4.0


class ClickedImages(NamedTuple):
    """Square images, and where their parts are."""

    pixels: Tensor  # (images, 3, size, size), normalised
    clicks: Tensor  # (images, parts, clicks, 2) from 0 to 1, and NaN for no click. A part without any is hidden
    origin: Tensor  # (images,) the number of the clicked image that each is a view of


@torch.no_grad()
def fit_finder(encoder: PartEncoder, pixels: Tensor, clicks: Tensor, may_mirror: bool, emit: Emit) -> float:
    """Fit the finder of an encoder, in place. The same images always give the same finder.

    Args:
        encoder: The encoder, on any device.
        pixels: (images, 3, size, size) at least three images, as the encoder takes them.
        clicks: As in `ClickedImages`, on the CPU.
        may_mirror: Whether a part keeps its name in a mirror.
        emit: Gets the progress.

    Returns:
        The share of the clicked parts that are found, each by a finder that was not fitted on that image.
    """
    generator = torch.Generator().manual_seed(0)
    device = encoder.pixel_mean.device
    count = len(pixels)
    images = ClickedImages(encoder.normalised(pixels.to(device)).cpu(), clicks, torch.arange(count))
    finder = PartFinder(encoder.parts, encoder.object_width, math.isqrt(len(encoder.finder.centres)))

    def tokens_of(views: ClickedImages, task: str, is_coarse: bool) -> Tensor:
        batches = []
        for batch in views.pixels.split(IMAGES_AT_ONCE):
            batch = batch.to(device)
            tokens = (
                encoder.coarse_tokens(batch)
                if is_coarse
                else run_transformer(encoder.network, batch, encoder.precision)[0]
            )
            batches.append(tokens.cpu())
            emit(Progress(task, sum(map(len, batches)), len(views.pixels)))
        return torch.cat(batches)

    if encoder.parts >= FEWEST_PARTS_TO_OUTLINE:
        views = _random_views(images, (-0.3, 0.5), 0.2, may_mirror, generator)
        _fit_object(finder, tokens_of(views, "learning the object", is_coarse=True), views.clicks)
    encoder.finder.load_state_dict(finder.state_dict())

    looks = [encoder.look_for_object(batch.to(device)) for batch in images.pixels.split(IMAGES_AT_ONCE)]
    enlarged, centre, size, region = (torch.cat(column).cpu() for column in zip(*looks, strict=True))
    kept = clicks.where(_is_in_object(region, clicks)[..., None], torch.nan)  # the others are painted over
    objects = ClickedImages(enlarged, _seen_through(kept, centre, size), images.origin)
    plain = _random_views(objects, (-0.5, 0.3), 0.25, may_mirror, generator)
    pasted = _with_foreign_parts(_random_views(objects, (-0.3, 0.2), 0.15, may_mirror, generator), generator)
    views = ClickedImages._make(torch.cat(pair) for pair in zip(plain, pasted, strict=True))
    views = views._replace(clicks=views.clicks.where(_is_in_view(views.clicks)[..., None], torch.nan))
    found = _fit_parts(finder, tokens_of(views, "learning the parts", is_coarse=False), views, count)
    encoder.finder.load_state_dict(finder.state_dict())
    return found / max(1, int(_is_in_view(clicks).any(2).sum()))


def _seen_through(clicks: Tensor, centre: Tensor, size: Tensor) -> Tensor:
    """Return where the `clicks` lie after `cut_out` with these boxes."""
    return (clicks - centre[:, None, None]) / size[:, None, None] + 0.5


def _random_views(
    images: ClickedImages, log_sizes: tuple[float, float], shift: float, may_mirror: bool, generator: torch.Generator
) -> ClickedImages:
    """Return the `images` as they are, followed by views through random boxes."""
    count = len(images.pixels)
    origin = torch.arange(max(count, VIEWS)) % count

    def uniform(low: float, high: float, columns: int) -> Tensor:
        draws = torch.empty(len(origin), columns).uniform_(low, high, generator=generator)
        draws[:count] = 0
        return draws

    size = (uniform(*log_sizes, 1) + uniform(-0.15, 0.15, 2)).exp()
    if may_mirror:
        size[torch.arange(len(origin)) // count % 2 == 1, 0] *= -1
    centre = 0.5 + uniform(-shift, shift, 2)
    pixels = cut_out(images.pixels[origin], centre, size)
    return ClickedImages(pixels, _seen_through(images.clicks[origin], centre, size), origin)


def _with_foreign_parts(views: ClickedImages, generator: torch.Generator) -> ClickedImages:
    """Paste two parts of other views over the same parts of each view.

    The finder then also finds a part that does not match the rest of its object. A part comes from an image of the same
    fold, so that held-out images stay unseen.
    """
    count, parts = views.clicks.shape[:2]
    side = views.pixels.shape[2]
    positions = patch_centres(side).view(side, side, 2)
    pixels = views.pixels.clone()
    for view in range(count):
        donors = (views.origin % FOLDS == views.origin[view] % FOLDS).nonzero()[:, 0]
        for part in torch.randperm(parts, generator=generator)[:2]:
            donor = int(donors[torch.randint(len(donors), (), generator=generator)])
            radius = 0.08 + 0.09 * torch.rand((), generator=generator)
            here, there = views.clicks[[view, donor], part, 0]
            if not (here + there).isnan().any():
                moved = cut_out(views.pixels[donor, None], (0.5 - here + there)[None], torch.ones(1, 2))[0]
                pixels[view].lerp_(moved, ((radius - (positions - here).norm(dim=2)) / 0.01).clamp(0, 1))
    return views._replace(pixels=pixels)


def _fit_object(finder: PartFinder, tokens: Tensor, clicks: Tensor) -> None:
    """Learn to tell the object's patches from those that lie well outside all lines between two `clicks`.

    The object's patches lie at the clicks and on the shortest lines that join them, so thin links like a neck count.
    """
    side = math.isqrt(tokens.shape[1])
    centres = patch_centres(side)
    inside, outside = [], []
    for of_view, points in zip(tokens, clicks.flatten(1, 2), strict=True):
        points = points[~points[:, 0].isnan()]
        if len(points) < FEWEST_PARTS_TO_OUTLINE:
            continue
        extent = (points.amax(0) - points.amin(0)).max()
        on_lines = torch.lerp(points[:, None, None], points[None, :, None], torch.linspace(0, 1, 5)[:, None])
        on_tree = on_lines[minimum_spanning_tree(torch.cdist(points, points).numpy() + 1).nonzero()]
        inside.append(of_view[torch.cdist(centres, on_tree.flatten(0, 1)).amin(1) < 0.5 / side + 0.02 * extent])
        outside.append(of_view[torch.cdist(centres, on_lines.reshape(-1, 2)).amin(1) > 0.5 / side + 0.12 * extent])
    if not (sum(map(len, inside)) and sum(map(len, outside))):
        return
    of_object, of_ground = torch.cat(inside), torch.cat(outside)
    weight = torch.zeros_like(finder.object_weight, requires_grad=True)
    bias = torch.zeros((), requires_grad=True)

    def objective() -> Tensor:
        misses = F.softplus(-SHARPNESS * (of_object @ weight + bias / 4)).mean()
        false_alarms = F.softplus(SHARPNESS * (of_ground @ weight + bias / 4)).mean()
        return misses + false_alarms + OBJECT_PENALTY * weight.square().sum()

    minimise(objective, [weight, bias], ITERATIONS)
    finder.object_weight.copy_(SHARPNESS * weight)
    for lenience in torch.linspace(0, MOST_LENIENCE, 3):  # until the object has every part in nearly every view
        finder.object_bias.copy_(SHARPNESS * bias / 4 + lenience)
        is_kept = _is_in_object(finder.find_object(tokens), clicks)
        if (is_kept.sum((0, 2)) >= SHARE_TO_KEEP * _is_in_view(clicks).sum((0, 2))).all():
            break


def _is_in_view(clicks: Tensor) -> Tensor:
    return ((clicks >= 0) & (clicks <= 1)).all(3)


def _is_in_object(region: Tensor, clicks: Tensor) -> Tensor:
    """Return (images, parts, clicks) whether each click is in a patch of the object's `region`, or at its edge."""
    opacity = F.grid_sample(region, 2 * clicks.nan_to_num() - 1, padding_mode="border", align_corners=False)[:, 0]
    return (opacity > 0.25) & _is_in_view(clicks)


def _fit_parts(finder: PartFinder, tokens: Tensor, views: ClickedImages, images: int) -> int:
    """Fit the parts' maps and their visibility. Return how many parts are found in held-out images.

    A part's score is the logsumexp of its map, less its mean in the clicked images. Held-out folds show how low the
    score of a visible part falls in a new image. The first `images` of the `views` are the clicked images themselves.
    """
    is_visible = ~views.clicks[..., 0].isnan().all(2)  # (views, parts)
    is_unchanged = torch.arange(len(tokens)) < images

    def fit_on(rows: Tensor) -> Tensor:
        """Fit the maps on some views, and return each part's usual logsumexp where it is visible, or NaN."""
        finder.part_weight.copy_(_solve_maps(with_surroundings(tokens[rows]), views.clicks[rows], finder.centres))
        counted = is_visible[rows & is_unchanged]
        return (finder.part_maps(tokens[rows & is_unchanged]).logsumexp(2) * counted).sum(0) / counted.sum(0)

    score = torch.empty(is_visible.shape)
    distance = torch.empty(is_visible.shape)
    for fold in range(FOLDS):
        held_out = views.origin % FOLDS == fold
        usual = fit_on(~held_out)
        score[held_out] = finder.part_maps(tokens[held_out]).logsumexp(2) - usual
        offsets = finder.find_parts(tokens[held_out]).position[:, :, None] - views.clicks[held_out]
        distance[held_out] = offsets.norm(dim=3).nan_to_num(torch.inf).amin(2)

    limit, slope = _visibility_limit(score[is_visible], score[~is_visible])
    usual = fit_on(torch.ones_like(is_unchanged))
    finder.visible_slope.copy_(slope)
    finder.visible_bias.copy_((-slope * (usual + limit)).nan_to_num(-100))
    return int((distance[:images] <= NEAR).sum())


def _visibility_limit(visible: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Return the score below which a part counts as hidden, and the slope from a score to a logit.

    The limit lies midway between the held-out scores of `visible` and `hidden` parts, unless that would hide too many
    visible ones. A logistic regression would not do: hidden parts are rare, so it would call nearly everything visible.
    """
    # Add 0, the usual score in the clicked images, so that there is always at least one score.
    visible = torch.cat([visible, visible.new_zeros(1)])
    typical = visible.nanmedian()
    limit = visible.nanquantile(SHARE_CALLED_HIDDEN).fmin((typical + hidden.nanmedian()) / 2)
    return limit, LOGIT_OF_A_USUAL_PART / (typical - limit).clamp(min=0.1)


def _solve_maps(tokens: Tensor, clicks: Tensor, centres: Tensor) -> Tensor:
    """Return the (parts, width) weights whose softmax over the patches, and over "hidden", fits the `clicks`."""
    squared_distance = (centres - clicks[:, :, :, None]).square().sum(4)  # (views, parts, clicks, patches)
    is_hidden = squared_distance.isnan().all(3).all(2)
    near = (-squared_distance / (2 * CLICK_SPREAD**2)).softmax(3).nan_to_num().sum(2)
    target = F.normalize(torch.cat([near, is_hidden[:, :, None]], 2), p=1, dim=2)
    weight = tokens.new_zeros(clicks.shape[1], tokens.shape[2], requires_grad=True)
    hidden = tokens.new_zeros(clicks.shape[1], 1, requires_grad=True)

    def objective() -> Tensor:
        logits = SHARPNESS * torch.cat([(tokens @ weight.T).mT, hidden.expand(len(tokens), -1, -1) / 4], 2)
        return -(target * logits.log_softmax(2)).sum((1, 2)).mean() + PART_PENALTY * weight.square().sum()

    minimise(objective, [weight, hidden], ITERATIONS)
    return SHARPNESS * weight.detach()
