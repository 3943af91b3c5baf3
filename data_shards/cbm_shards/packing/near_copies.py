"""Scores pairs of images that may be the same picture: compressed, resized, brightened, mirrored or slightly moved.

It works on grey thumbnails of 32 × 32 pixels. The strengths of an image's low frequencies propose four similar images.
Each pair is then aligned by a mirror, a quarter turn and a small affine map. Its score is the correlation of the two
images' fine detail.
"""

from functools import partial
from hashlib import sha256
from typing import NamedTuple

import cv2
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.fft import dctn, fft2, irfft2, rfft2

from cbm_core.events import Emit
from cbm_shards.format.thumbnails import RICH_DETAIL, SIDE, Detail, Thumbnails, amount_of_detail, fine_detail
from cbm_shards.hashed_rng import Indices, permutation
from cbm_shards.packing.neighbours import Descriptors, nearest_neighbours
from cbm_shards.packing.thumbnail_file import ThumbnailFile
from cbm_shards.packing.work import PackingTask, PackingWork, TaskContext
from cbm_shards.parallel import run_ahead

LEAST_DETAIL = 0.3  # flatter images are compared only for identity
DETAIL_TO_ALIGN = 0.45  # drawings with less are compared without aligning, since any two triangles can be aligned
HIGHEST_FREQUENCY = 8  # waves across an image, in a descriptor
CANDIDATES = 4  # for each image
LEAST_SIMILARITY = 0.45  # of a candidate's descriptor
LARGEST_SHIFT = 4  # in a thumbnail's pixels
WORTH_ALIGNING = 0.3  # the score from which a pair gets an affine alignment
MATCHED = 0.8  # the score from which a pair may be a copy
MARGIN = 2  # pixels at the edges that are not compared, since moving an image fills them with anything
BATCH_SIZE = 256
PAIRS_PER_TASK = 64 * BATCH_SIZE
COARSE_FREQUENCIES = 8  # along each side
MOST_SHOTS = 16  # of a blurred scene
# For blurred shots, a distance is 1 minus the correlation of their coarse shapes.
BLURRED_NEAR = 0.1  # the largest distance between shots of one scene
BLURRED_GAP = 4  # any other image must be this many times as far
BLURRED_FLOOR = 0.005  # smaller distances count as this


class ScoredPairs(NamedTuple):
    """Pairs of images, by position, with a score for each pair."""

    first: Indices
    second: Indices
    scores: NDArray[np.float32]  # the correlation of their detail once they are aligned


def find_similar_pairs(thumbnails: ThumbnailFile, details: NDArray[np.float64], work: PackingWork) -> ScoredPairs:
    """Return the pairs of `thumbnails` that may be near-copies, with their scores. The time grows as n log² n.

    `details` has the amount of detail of each thumbnail, and `work` runs the tasks.
    """
    detailed = np.flatnonzero(details >= LEAST_DETAIL)
    pairs = detailed[_candidate_pairs(_frequency_descriptors(thumbnails, detailed), work.emit)]
    scores = _score_pairs(thumbnails, pairs, work)
    # Images of one fixed scene would fall into many small sets of their closest. Random pairs show that all are alike.
    matched = np.unique(pairs[:, scores >= MATCHED])
    matched = matched[permutation(len(matched), "near-copies")]
    controls = np.stack([matched[:-1], matched[1:]])
    first, second = np.concatenate([pairs, controls], axis=1)
    return ScoredPairs(first, second, np.concatenate([scores, _score_pairs(thumbnails, controls, work)]))


def find_blurred_pairs(thumbnails: ThumbnailFile, details: NDArray[np.float64], work: PackingWork) -> Indices:
    """Return the (2, pairs) positions of `thumbnails` that are blurred shots of one scene.

    Their fine detail is only noise, so `find_similar_pairs` misses them. But their coarse shapes agree far better with
    each other than with any other image.
    """
    images = np.flatnonzero(details >= RICH_DETAIL)
    weights = np.sqrt(np.hypot(*np.indices((COARSE_FREQUENCIES, COARSE_FREQUENCIES), np.float32)))
    shapes = np.empty((len(images), weights.size), np.float32)
    for start in range(0, len(images), BATCH_SIZE):
        spectra = dctn(thumbnails[images[start : start + BATCH_SIZE]].astype(np.float32), axes=(1, 2))
        coarse = spectra[:, :COARSE_FREQUENCIES, :COARSE_FREQUENCIES] * weights
        shapes[start : start + BATCH_SIZE] = coarse.reshape(len(coarse), -1)
    _normalise(shapes)
    others, similarities = nearest_neighbours(shapes, MOST_SHOTS, work.emit)
    distances = np.maximum(1 - similarities, BLURRED_FLOOR)
    is_gap = (distances[:, :-1] <= BLURRED_NEAR) & (distances[:, 1:] >= BLURRED_GAP * distances[:, :-1])
    is_gap &= others[:, 1:] >= 0
    image, place = np.nonzero(np.logical_or.accumulate(is_gap[:, ::-1], axis=1)[:, ::-1])  # those before the last gap
    pairs, votes = np.unique(np.sort([image, others[image, place]], axis=0), axis=1, return_counts=True)
    return np.asarray(images[pairs[:, votes == 2]])


def _score_pairs(thumbnails: ThumbnailFile, pairs: Indices, work: PackingWork) -> NDArray[np.float32]:
    """Return the score of each of the (2, pairs) `pairs`."""
    starts = range(0, pairs.shape[1], PAIRS_PER_TASK)

    def task(start: int) -> PackingTask:
        both = thumbnails[pairs[:, start : start + PAIRS_PER_TASK]]
        key = work.key(sha256(both.tobytes()).hexdigest())
        return PackingTask(partial(_score_on_threads, both), both.shape[1], f"pairs-{key}")

    scores = np.empty(pairs.shape[1], np.float32)
    for position, found in work.run("comparing similar images", map(task, starts), len(scores)):
        scores[starts[position] : starts[position] + PAIRS_PER_TASK] = found["score"].to_numpy()
    return scores


def _score_on_threads(both: Thumbnails, context: TaskContext) -> pa.Table:
    """Return the score of each pair in `both`, whose shape is (2, pairs, SIDE, SIDE)."""
    batches = (both[:, start : start + BATCH_SIZE] for start in range(0, both.shape[1], BATCH_SIZE))
    jobs = ((None, [partial(_score_batch, *batch)]) for batch in batches)
    scores = [found for _, (found,) in run_ahead(jobs, context.threads, depth=2 * context.threads)]
    return pa.table({"score": np.concatenate(scores)})


def _normalise(vectors: Descriptors) -> None:
    """Scale each row of `vectors` to length 1, in place and without a large temporary array."""
    for start in range(0, len(vectors), BATCH_SIZE):
        batch = vectors[start : start + BATCH_SIZE]
        batch /= np.linalg.norm(batch, axis=1, keepdims=True) + 1e-6


def _frequency_descriptors(thumbnails: ThumbnailFile, images: Indices) -> Descriptors:
    """Return a unit vector of low-frequency strengths for each image. Mirrors, turns and shifts hardly change it."""
    window = np.hanning(SIDE + 2)[1:-1].astype(np.float32)
    window = np.outer(window, window)
    down, right = np.triu_indices(HIGHEST_FREQUENCY + 1)
    is_used = (right > 0) & (np.hypot(down, right) <= HIGHEST_FREQUENCY)
    down, right = down[is_used], right[is_used]
    descriptors = np.empty((len(images), 4 * len(down)), np.float32)
    for start in range(0, len(images), BATCH_SIZE):
        grey = thumbnails[images[start : start + BATCH_SIZE]] * window
        spectra = np.abs(fft2(grey - window * grey.sum((1, 2), keepdims=True) / window.sum()))
        # A mirror or a turn only exchanges these four. Photographs have less of the higher frequencies.
        four = np.stack([spectra[:, y, sign * x] for y, x in ((down, right), (right, down)) for sign in (1, -1)], 2)
        values = np.sqrt(np.sort(four) * np.hypot(down, right)[:, None]).reshape(len(grey), -1)
        descriptors[start : start + BATCH_SIZE] = values / (np.linalg.norm(values, axis=1, keepdims=True) + 1e-6)
    # Subtract what all images share. Dividing by one more keeps a set of nothing but copies from becoming zero.
    descriptors -= descriptors.sum(0) / (len(descriptors) + 1)
    _normalise(descriptors)
    return descriptors


def _candidate_pairs(descriptors: Descriptors, emit: Emit) -> Indices:
    """Return the (2, pairs) positions of each image and its most similar others. No pair is listed twice."""
    others, similarities = nearest_neighbours(descriptors, CANDIDATES, emit)
    image, place = np.nonzero(similarities >= LEAST_SIMILARITY)
    return np.unique(np.sort([image, others[image, place]], axis=0), axis=1)


def _score_batch(first: Thumbnails, second: Thumbnails) -> NDArray[np.float32]:
    """Return the score of each pair of thumbnails in `first` and `second`.

    The best mirror, turn and shift are found first. Only pairs that then agree somewhat get an affine alignment.
    """
    fixed = np.stack([fine_detail(grey) for grey in first])
    moving = np.stack([fine_detail(grey) for grey in second])
    mirrored = [moving[:, ::down, ::right] for down in (1, -1) for right in (1, -1)]
    turns = [*mirrored, *(turn.swapaxes(1, 2) for turn in mirrored)]
    shifts = np.arange(-LARGEST_SHIFT, LARGEST_SHIFT + 1)
    spectrum = rfft2(fixed).conj()
    products = np.stack([irfft2(rfft2(turn) * spectrum)[:, shifts[:, None], shifts] for turn in turns], 1)
    turn, down, right = np.unravel_index(products.reshape(len(first), -1).argmax(1), products.shape[1:])
    scores: NDArray[np.float32] = products.max((1, 2, 3))
    is_drawing = np.array(
        [min(map(amount_of_detail, pair)) < DETAIL_TO_ALIGN for pair in zip(fixed, moving, strict=True)]
    )
    scores[is_drawing] = products[is_drawing, 0, LARGEST_SHIFT, LARGEST_SHIFT]
    scores /= np.linalg.norm(fixed, axis=(1, 2)) * np.linalg.norm(moving, axis=(1, 2))
    for pair in np.flatnonzero((scores >= WORTH_ALIGNING) & ~is_drawing):
        aligned = _aligned_score(fixed[pair], turns[turn[pair]][pair], shifts[right[pair]], shifts[down[pair]])
        scores[pair] = max(scores[pair], aligned)
    return scores


def _aligned_score(fixed: Detail, moving: Detail, right: int, down: int) -> float:
    """Return the correlation under the best affine map near this shift (ECC, Evangelidis and Psarakis 2008)."""
    inner = fixed[MARGIN:-MARGIN, MARGIN:-MARGIN]
    warp = np.array([[1, 0, right + MARGIN], [0, 1, down + MARGIN]], np.float32)
    stop = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 15, 0.002)
    moving = np.ascontiguousarray(moving)
    everywhere = np.ones(moving.shape, np.uint8)
    try:
        return cv2.findTransformECC(inner, moving, warp, cv2.MOTION_AFFINE, stop, everywhere, 1)[0]
    except cv2.error:  # the alignment did not converge
        return 0.0
