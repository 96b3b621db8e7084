"""Near-duplicates: re-encoded, resized, flipped or rotated copies, and frames of one video."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

THUMBNAIL_SIZE = 12
THUMBNAIL_BYTES = 3 * THUMBNAIL_SIZE * THUMBNAIL_SIZE

# The maximum RMS difference of near-duplicates: a fraction of the contrast, plus 8-bit levels.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 0.15, 0.5
_HASH_COUNT, _NEIGHBOR_COUNT, _MAX_HAMMING_DISTANCE = 8, 12, 12
_BATCH_SIZE = 4096

_PIXEL_INDICES = np.arange(THUMBNAIL_BYTES).reshape(THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)
ORIENTATION_PERMUTATIONS = np.stack(
    [
        np.rot90(grid, rotation_count).ravel()
        for grid in (_PIXEL_INDICES, _PIXEL_INDICES[:, ::-1])
        for rotation_count in range(4)
    ]
)
"""[8, THUMBNAIL_BYTES]: indices that flip a thumbnail and rotate it by multiples of 90 degrees."""

# An orbit is a set of thumbnail indices that the orientations map to each other.
_ORBITS = np.unique(np.sort(ORIENTATION_PERMUTATIONS, axis=0), axis=1)
_ORBIT_WEIGHTS = np.sqrt([len({*orbit}) / THUMBNAIL_BYTES for orbit in _ORBITS.T], dtype=np.float32)

IndexPairs = NDArray[np.intp]


def make_thumbnail(image: Image.Image) -> bytes:
    return image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR).tobytes()


def stack_thumbnails(thumbnails: Iterable[bytes]) -> NDArray[np.uint8]:
    return np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, THUMBNAIL_BYTES)


def find_similar_pairs(thumbnails: Sequence[bytes]) -> IndexPairs:
    """Return indices [2, P] of thumbnails that match in some orientation, closest first."""
    pixels = stack_thumbnails(thumbnails)
    if not len(pixels):
        return np.zeros((2, 0), np.intp)
    moments = np.concatenate(
        [_compute_orbit_moments(pixels[batch]) for batch in _split_batches(np.arange(len(pixels)))]
    )
    tolerances = _RELATIVE_TOLERANCE * np.linalg.norm(moments, axis=1) + _ABSOLUTE_TOLERANCE
    matches, match_distances = [np.zeros((2, 0), np.intp)], [np.zeros(0, np.float32)]
    for hashes, orientations in (
        (_compute_hashes(pixels, subtract_mean_color), ORIENTATION_PERMUTATIONS[:1]),
        (_compute_hashes(moments, _compute_invariant_features), ORIENTATION_PERMUTATIONS[1:]),
    ):
        for candidates in _find_candidate_pairs(hashes):
            lower_bounds = np.linalg.norm(moments[candidates[0]] - moments[candidates[1]], axis=1)
            pairs = candidates[:, lower_bounds <= tolerances[candidates].min(0)]
            distances = _compute_distances(pixels[pairs[0]], pixels[pairs[1]], orientations)
            matches.append(pairs[:, distances <= 1])
            match_distances.append(distances[distances <= 1])
    order = np.concatenate(match_distances).argsort(kind="stable")
    return np.concatenate(matches, axis=1)[:, order]


def select_mutual_neighbors(pairs: IndexPairs) -> IndexPairs:
    """Return the mutual nearest neighbors among `pairs`, which must be sorted closest first."""
    _, first_occurrences = np.unique(pairs.T, return_index=True)
    pair_indices, counts = np.unique(first_occurrences // 2, return_counts=True)
    return pairs[:, pair_indices[counts == 2]]


def subtract_mean_color(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    colors = pixels.reshape(-1, THUMBNAIL_SIZE * THUMBNAIL_SIZE, 3).astype(np.float32)
    return (colors - colors.mean(1, keepdims=True)).reshape(-1, THUMBNAIL_BYTES)


def _compute_invariant_features(moments: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return orientation-invariant features: each orbit's mean, and its centered std."""
    mean, std = np.hsplit(moments / np.tile(_ORBIT_WEIGHTS, 2), 2)
    return np.hstack([mean, std - std.mean(1, keepdims=True)])


def _compute_orbit_moments(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return each orbit's mean and std, weighted so that their norm is the thumbnail's contrast.

    The distance between two rows is at most the thumbnails' RMS difference in any orientation.
    """
    values = subtract_mean_color(pixels)[:, _ORBITS]
    return np.hstack([values.mean(1) * _ORBIT_WEIGHTS, values.std(1) * _ORBIT_WEIGHTS])


def _compute_hashes(
    inputs: NDArray[Any], compute_features: Callable[[NDArray[Any]], NDArray[np.float32]]
) -> NDArray[np.uint64]:
    """Return [N, _HASH_COUNT] locality-sensitive hashes, with a random hyperplane for each bit."""
    shape = compute_features(inputs[:0]).shape[1], 64 * _HASH_COUNT
    planes = np.random.default_rng(0).standard_normal(shape, np.float32)
    hashes = np.zeros((len(inputs), _HASH_COUNT), np.uint64)
    for batch in _split_batches(np.arange(len(inputs))):
        bits = compute_features(inputs[batch]) @ planes > 0
        hashes[batch] = np.packbits(bits, axis=1).view(np.uint64)
    return hashes


def _find_candidate_pairs(hashes: NDArray[np.uint64]) -> Iterator[IndexPairs]:
    """Yield neighbors in input order (video frames) and in each hash's order, in linear time."""
    for order in [np.arange(len(hashes)), *map(np.argsort, hashes.T)]:
        for step in range(1, _NEIGHBOR_COUNT + 1):
            pairs = np.stack([order[:-step], order[step:]])
            bit_counts = np.bitwise_count(hashes[pairs[0], 0] ^ hashes[pairs[1], 0])
            yield from _split_batches(pairs[:, bit_counts <= _MAX_HAMMING_DISTANCE])


def _compute_distances(
    first: NDArray[np.uint8], second: NDArray[np.uint8], orientations: NDArray[np.intp]
) -> NDArray[np.float32]:
    """Return each pair's RMS difference in its closest orientation, divided by the tolerance."""
    contrast = np.minimum(*(subtract_mean_color(pixels).std(1) for pixels in (first, second)))
    values = first.astype(np.float32)
    # Compensate for a small difference in brightness.
    shift = (values.mean(1) - second.mean(1, dtype=np.float32)).clip(-contrast / 2, contrast / 2)
    values -= shift[:, None]
    errors = np.min([np.square(values - second[:, order]).mean(1) for order in orientations], 0)
    return np.sqrt(errors) / (_RELATIVE_TOLERANCE * contrast + _ABSOLUTE_TOLERANCE)


def _split_batches(indices: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
    for start in range(0, indices.shape[-1], _BATCH_SIZE):
        yield indices[..., start : start + _BATCH_SIZE]
