"""Scores pairs of images that may be one picture: compressed, resized, brightened, mirrored or slightly moved.

Their spectra propose a few pairs for each image. Each pair is then aligned, and judged by its fine detail.
"""

from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.fft import dctn, fft2, irfft2, rfft2

from cbm_core.machine import usable_cores
from cbm_shards.format.thumbnails import RICH_DETAIL, SIDE, Detail, Thumbnails, amount_of, detail
from cbm_shards.hashed_rng import Indices, permutation
from cbm_shards.packing.neighbours import Descriptors, nearest_neighbours
from cbm_shards.parallel import run_ahead

LEAST_DETAIL = 0.3
DETAIL_TO_ALIGN = 0.45  # Drawings with less are compared as they lie, since any two triangles can be aligned
HIGHEST_FREQUENCY = 8  # waves across an image, in a descriptor
CANDIDATES = 4  # for each image
LEAST_SIMILARITY = 0.45  # of a candidate's descriptor
LARGEST_SHIFT = 4  # in a thumbnail's pixels
WORTH_ALIGNING, MATCHED = 0.3, 0.8  # scores
MARGIN = 2  # pixels at the edges that are not compared, since moving an image fills them with anything
AT_ONCE = 256
COARSE_FREQUENCIES = 8  # along each side
MOST_SHOTS = 16  # of a blurred scene
BLURRED_NEAR, BLURRED_GAP, BLURRED_FLOOR = 0.1, 4, 0.005  # a distance is 1 less the correlation of coarse shapes


class Pairs(NamedTuple):
    first: Indices
    second: Indices
    scores: NDArray[np.float32]  # the correlation of their detail once they are aligned


def scored_pairs(thumbnails: Thumbnails) -> Pairs:
    """The pairs of positions in `thumbnails` that may be near-copies. The time grows as n log² n."""
    detailed = np.flatnonzero([amount_of(detail(grey)) >= LEAST_DETAIL for grey in thumbnails])
    pairs = detailed[_candidates(_descriptors(thumbnails, detailed))]
    scores = _all_scores(thumbnails, pairs)
    # Images of one fixed scene would fall into many small sets of their closest. Random pairs show that all are alike.
    matched = np.unique(pairs[:, scores >= MATCHED])
    matched = matched[permutation(len(matched), "near-copies")]
    controls = np.stack([matched[:-1], matched[1:]])
    first, second = np.concatenate([pairs, controls], axis=1)
    return Pairs(first, second, np.concatenate([scores, _all_scores(thumbnails, controls)]))


def blurred_pairs(thumbnails: Thumbnails) -> Indices:
    """(2, pairs) of shots whose fine detail is only noise. Their coarse shapes agree far better than any other's."""
    images = np.flatnonzero([amount_of(detail(grey)) >= RICH_DETAIL for grey in thumbnails])
    weights = np.sqrt(np.hypot(*np.indices((COARSE_FREQUENCIES, COARSE_FREQUENCIES), np.float32)))
    shapes = np.empty((len(images), weights.size), np.float32)
    for start in range(0, len(images), AT_ONCE):
        spectra = dctn(thumbnails[images[start : start + AT_ONCE]].astype(np.float32), axes=(1, 2))
        coarse = spectra[:, :COARSE_FREQUENCIES, :COARSE_FREQUENCIES] * weights
        shapes[start : start + AT_ONCE] = coarse.reshape(len(coarse), -1)
    shapes /= np.linalg.norm(shapes, axis=1, keepdims=True) + 1e-6
    others, similarities = nearest_neighbours(shapes, MOST_SHOTS)
    distances = np.maximum(1 - similarities, BLURRED_FLOOR)
    is_gap = (distances[:, :-1] <= BLURRED_NEAR) & (distances[:, 1:] >= BLURRED_GAP * distances[:, :-1])
    is_gap &= others[:, 1:] >= 0
    image, place = np.nonzero(np.logical_or.accumulate(is_gap[:, ::-1], axis=1)[:, ::-1])  # those before the last gap
    pairs, votes = np.unique(np.sort([image, others[image, place]], axis=0), axis=1, return_counts=True)
    return np.asarray(images[pairs[:, votes == 2]])


def _all_scores(thumbnails: Thumbnails, pairs: Indices) -> NDArray[np.float32]:
    parts = (slice(start, start + AT_ONCE) for start in range(0, pairs.shape[1], AT_ONCE))
    jobs = ((part, [partial(_scores, *thumbnails[pairs[:, part]])]) for part in parts)
    scores = np.empty(pairs.shape[1], np.float32)
    for part, (found,) in run_ahead(jobs, usable_cores(), usable_cores()):
        scores[part] = found
    return scores


def _descriptors(thumbnails: Thumbnails, images: Indices) -> Descriptors:
    """Unit vectors of how strong each low frequency is. Mirrors, quarter turns and small shifts leave them alike."""
    window = np.hanning(SIDE + 2)[1:-1].astype(np.float32)
    window = np.outer(window, window)
    down, right = np.triu_indices(HIGHEST_FREQUENCY + 1)
    is_used = (right > 0) & (np.hypot(down, right) <= HIGHEST_FREQUENCY)
    down, right = down[is_used], right[is_used]
    descriptors = np.empty((len(images), 4 * len(down)), np.float32)
    for start in range(0, len(images), AT_ONCE):
        grey = thumbnails[images[start : start + AT_ONCE]] * window
        spectra = np.abs(fft2(grey - window * grey.sum((1, 2), keepdims=True) / window.sum()))
        # A mirror or a turn only exchanges these four. Photographs have less of the higher frequencies.
        four = np.stack([spectra[:, y, sign * x] for y, x in ((down, right), (right, down)) for sign in (1, -1)], 2)
        values = np.sqrt(np.sort(four) * np.hypot(down, right)[:, None]).reshape(len(grey), -1)
        descriptors[start : start + AT_ONCE] = values / (np.linalg.norm(values, axis=1, keepdims=True) + 1e-6)
    # What all images share tells none apart. The 1 keeps a set of nothing but copies from cancelling out.
    descriptors -= descriptors.sum(0) / (len(descriptors) + 1)
    descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True) + 1e-6
    return descriptors


def _candidates(descriptors: Descriptors) -> Indices:
    """(2, pairs): each image with its most similar others. No pair is listed twice."""
    others, similarities = nearest_neighbours(descriptors, CANDIDATES)
    image, place = np.nonzero(similarities >= LEAST_SIMILARITY)
    return np.unique(np.sort([image, others[image, place]], axis=0), axis=1)


def _scores(first: Thumbnails, second: Thumbnails) -> NDArray[np.float32]:
    """A pair's best turn and shift are found first. Only pairs that then agree somewhat are aligned in full."""
    fixed, moving = np.stack([detail(grey) for grey in first]), np.stack([detail(grey) for grey in second])
    mirrored = [moving[:, ::down, ::right] for down in (1, -1) for right in (1, -1)]
    turns = [*mirrored, *(turn.swapaxes(1, 2) for turn in mirrored)]
    shifts, spectrum = np.arange(-LARGEST_SHIFT, LARGEST_SHIFT + 1), rfft2(fixed).conj()
    products = np.stack([irfft2(rfft2(turn) * spectrum)[:, shifts[:, None], shifts] for turn in turns], 1)
    turn, down, right = np.unravel_index(products.reshape(len(first), -1).argmax(1), products.shape[1:])
    scores: NDArray[np.float32] = products.max((1, 2, 3))
    is_drawing = np.array([min(map(amount_of, pair)) < DETAIL_TO_ALIGN for pair in zip(fixed, moving, strict=True)])
    scores[is_drawing] = products[is_drawing, 0, LARGEST_SHIFT, LARGEST_SHIFT]
    scores /= np.linalg.norm(fixed, axis=(1, 2)) * np.linalg.norm(moving, axis=(1, 2))
    for pair in np.flatnonzero((scores >= WORTH_ALIGNING) & ~is_drawing):
        aligned = _aligned_score(fixed[pair], turns[turn[pair]][pair], shifts[right[pair]], shifts[down[pair]])
        scores[pair] = max(scores[pair], aligned)
    return scores


def _aligned_score(fixed: Detail, moving: Detail, right: int, down: int) -> float:
    """The correlation under the best affine map near this shift (ECC, Evangelidis and Psarakis 2008)."""
    inner = fixed[MARGIN:-MARGIN, MARGIN:-MARGIN]
    warp = np.array([[1, 0, right + MARGIN], [0, 1, down + MARGIN]], np.float32)
    stop = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 15, 0.002)
    moving, everywhere = np.ascontiguousarray(moving), np.ones(moving.shape, np.uint8)
    try:
        return cv2.findTransformECC(inner, moving, warp, cv2.MOTION_AFFINE, stop, everywhere, 1)[0]
    except cv2.error:  # they drifted apart
        return 0.0
