"""Recognises an image: within a data set by its bytes, and across data sets by a signature of its pixels."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.fft import dctn

from cbm_core.images.decoding import upright
from cbm_core.images.validation import DecodedFile
from cbm_shards.format.stored_images import StoredImages
from cbm_shards.format.thumbnails import RICH_DETAIL, amount_of, detail, thumbnail

DIGEST_BYTES, HASH_BYTES = 8, 32
SIGNATURE_BYTES = DIGEST_BYTES + HASH_BYTES
HASHED_FREQUENCIES = np.s_[1:17, 1:17]
COPY_BITS = 20  # of 256, by which the hashes of two copies differ at most
ALIKE_BITS = 64
MOST_ALIKE = 8  # An image that resembles more than these is of a fixed scene, and its hash proves nothing
BAND_BYTES = 3

Signatures = NDArray[np.uint8]  # (images, SIGNATURE_BYTES)


def content_digest(file: DecodedFile) -> bytes:
    """The same for two files that differ only in their metadata, or in their format if that loses nothing."""
    if file.is_jpeg:
        return hashlib.sha256(file.content).digest()[:DIGEST_BYTES]
    pixels = np.ascontiguousarray(upright(file.pixels, file.orientation))
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(pixels.data)
    return digest.digest()[:DIGEST_BYTES]


def signature(file: DecodedFile) -> bytes:
    """An image's digest, then a hash that survives resizing and compression. That is zero for a plain image."""
    texture = detail(upright(thumbnail(file.pixels), file.orientation))
    if amount_of(texture) < RICH_DETAIL:
        return content_digest(file) + bytes(HASH_BYTES)
    return content_digest(file) + np.packbits(dctn(texture)[HASHED_FREQUENCIES] > 0).tobytes()


def are_among(signatures: Signatures, known: Signatures) -> NDArray[np.bool_]:
    """For each of `signatures`, whether its image is one of the `known`, perhaps resized or compressed again."""
    is_identical = np.isin(_numbers(signatures[:, :DIGEST_BYTES]), _numbers(known[:, :DIGEST_BYTES]))
    hashes, known_hashes = signatures[:, DIGEST_BYTES:], np.unique(known[:, DIGEST_BYTES:], axis=0)
    known_hashes = known_hashes[known_hashes.any(1)]
    pairs = []
    for start in range(0, HASH_BYTES - BAND_BYTES + 1, BAND_BYTES):  # close hashes are equal in some band
        band, known_band = (_numbers(each[:, start : start + BAND_BYTES]) for each in (hashes, known_hashes))
        order = known_band.argsort()
        first, last = (np.searchsorted(known_band[order], band, side) for side in ("left", "right"))
        for step in range(MOST_ALIKE + 1):
            found = np.flatnonzero(first + step < last)
            pairs.append(np.stack([found, order[first[found] + step]]))
    image, other = np.unique(np.concatenate(pairs, axis=1), axis=1)
    bits = np.bitwise_count(hashes[image] ^ known_hashes[other]).sum(1)
    copies, alike = (np.bincount(image[bits <= most], minlength=len(hashes)) for most in (COPY_BITS, ALIKE_BITS))
    return np.asarray(is_identical | ((copies > 0) & (alike <= MOST_ALIKE)))


def _numbers(rows: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """Rows of up to 8 bytes."""
    padded = np.zeros((len(rows), 8), np.uint8)
    padded[:, : rows.shape[1]] = rows
    return padded.view(np.uint64)[:, 0]


def content_keys(sets: Sequence[StoredImages]) -> list[NDArray[np.int64]]:
    """A number for each image, which it shares with an image of another set only if they are identical."""
    keys = [images.index["size"] << 32 | images.index["crc32"] for images in sets]
    shared = in_several(keys)
    for images, of_set in zip(sets, keys, strict=True):
        # A PNG holds CRCs of its own, which leave only about 16 bits of the whole file's CRC free to vary.
        for sample in np.flatnonzero(np.isin(of_set, shared) & (images.index["height_offset"] == 0)).tolist():
            of_set[sample] = int.from_bytes(hashlib.sha256(images.content(sample)).digest()[:8], signed=True)
    return keys


def in_several(keys: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    distinct, counts = np.unique(np.concatenate([np.unique(of_set) for of_set in keys]), return_counts=True)
    return np.asarray(distinct[counts > 1])
