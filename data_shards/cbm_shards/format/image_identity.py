"""Recognise copies of an image: within a data set by its bytes, and across data sets by a signature of its pixels."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.fft import dctn

from cbm_core.images.decoding import apply_orientation
from cbm_core.images.validation import DecodedFile
from cbm_shards.format.stored_images import StoredImages
from cbm_shards.format.thumbnails import RICH_DETAIL, amount_of_detail, fine_detail, thumbnail

DIGEST_BYTES = 8  # a signature begins with a digest of the exact content,
HASH_BYTES = 32  # and ends with a perceptual hash
SIGNATURE_BYTES = DIGEST_BYTES + HASH_BYTES
HASHED_FREQUENCIES = np.s_[1:17, 1:17]
COPY_BITS = 20  # the hashes of two copies differ in at most this many of their 256 bits
ALIKE_BITS = 64  # the same limit for images that only resemble each other
MOST_ALIKE = 8  # an image that resembles more images than this shows a fixed scene, so its hash proves nothing
BAND_BYTES = 3  # only hashes that are equal in a band of this many bytes are compared
FEWEST_TELLING_NUMBERS = 16  # equal vectors with so many different numbers are copies

Signatures = NDArray[np.uint8]  # (images, SIGNATURE_BYTES)


def content_digest(file: DecodedFile) -> bytes:
    """Return an 8-byte hash of the image in `file`. Its metadata and a lossless change of format do not affect it."""
    if file.is_jpeg:
        return hashlib.sha256(file.content).digest()[:DIGEST_BYTES]
    pixels = np.ascontiguousarray(apply_orientation(file.pixels, file.orientation))
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(pixels.data)
    return digest.digest()[:DIGEST_BYTES]


def signature(file: DecodedFile) -> bytes:
    """Return the 40 bytes that identify the image in `file`: its content digest, and then a perceptual hash.

    The perceptual hash survives resizing and compression. It is all zeros for an image with too little detail.
    """
    texture = fine_detail(apply_orientation(thumbnail(file.pixels), file.orientation))
    if amount_of_detail(texture) < RICH_DETAIL:
        return content_digest(file) + bytes(HASH_BYTES)
    return content_digest(file) + np.packbits(dctn(texture)[HASHED_FREQUENCIES] > 0).tobytes()


def vector_digests(vectors: NDArray[np.float32], names: Sequence[str]) -> list[bytes]:
    """Return an 8-byte hash of each of the `vectors`, by which its copies are recognised.

    Two rows of a plain table can be equal by chance. So a vector with few different numbers is hashed with its name.
    """
    distinct = (np.diff(np.sort(vectors, axis=1), axis=1) != 0).sum(1) + 1
    return [
        hashlib.sha256(vector.tobytes() + (b"" if count >= FEWEST_TELLING_NUMBERS else name.encode())).digest()[
            :DIGEST_BYTES
        ]
        for vector, name, count in zip(vectors, names, distinct, strict=True)
    ]


def vector_signature(digest: bytes) -> bytes:
    """Return the signature of the vector with this `digest`. It has no perceptual hash."""
    return digest + bytes(HASH_BYTES)


def match_known_images(signatures: Signatures, known: Signatures) -> NDArray[np.bool_]:
    """Return for each of `signatures` whether its image is among the `known` ones, even if resized or recompressed."""
    is_identical = np.isin(_as_integers(signatures[:, :DIGEST_BYTES]), _as_integers(known[:, :DIGEST_BYTES]))
    hashes = signatures[:, DIGEST_BYTES:]
    known_hashes = np.unique(known[:, DIGEST_BYTES:], axis=0)
    known_hashes = known_hashes[known_hashes.any(1)]
    pairs = []
    for start in range(0, HASH_BYTES - BAND_BYTES + 1, BAND_BYTES):  # close hashes are equal in some band
        band = _as_integers(hashes[:, start : start + BAND_BYTES])
        known_band = _as_integers(known_hashes[:, start : start + BAND_BYTES])
        order = known_band.argsort()
        first, last = (np.searchsorted(known_band[order], band, side) for side in ("left", "right"))
        for step in range(MOST_ALIKE + 1):
            found = np.flatnonzero(first + step < last)
            pairs.append(np.stack([found, order[first[found] + step]]))
    image, other = np.unique(np.concatenate(pairs, axis=1), axis=1)
    bits = np.bitwise_count(hashes[image] ^ known_hashes[other]).sum(1)
    copies, alike = (np.bincount(image[bits <= most], minlength=len(hashes)) for most in (COPY_BITS, ALIKE_BITS))
    return np.asarray(is_identical | ((copies > 0) & (alike <= MOST_ALIKE)))


def _as_integers(rows: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """Return each of `rows`, which have up to 8 bytes, as one integer."""
    padded = np.zeros((len(rows), 8), np.uint8)
    padded[:, : rows.shape[1]] = rows
    return padded.view(np.uint64)[:, 0]


def content_keys(sets: Sequence[StoredImages]) -> list[NDArray[np.int64]]:
    """Return an integer key for each image in each of `sets`. Only identical images share one across sets."""
    keys = [images.index["size"] << 32 | images.index["crc32"] for images in sets]
    shared = keys_in_several_sets(keys)
    for images, set_keys in zip(sets, keys, strict=True):
        # A PNG holds CRCs of its own, which leave only about 16 bits of the whole file's CRC free to vary.
        for sample in np.flatnonzero(np.isin(set_keys, shared) & (images.index["height_offset"] == 0)).tolist():
            set_keys[sample] = int.from_bytes(hashlib.sha256(images.content(sample)).digest()[:8], signed=True)
    return keys


def keys_in_several_sets(keys: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    """Return the keys that occur in more than one of the arrays `keys`."""
    distinct, counts = np.unique(np.concatenate([np.unique(set_keys) for set_keys in keys]), return_counts=True)
    return np.asarray(distinct[counts > 1])
