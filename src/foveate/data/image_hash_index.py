"""Hashes of a model's training images, for detecting copies of those images in other data."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Self

import numpy as np
from numpy.typing import NDArray

from foveate.data.dataset import Sample
from foveate.data.image_scan import ImageScan
from foveate.data.near_duplicates import (
    ORIENTATION_PERMUTATIONS,
    THUMBNAIL_BYTES,
    stack_thumbnails,
    subtract_mean_color,
)

_SIGNATURE_SIZE = 16
# The maximum RMS difference of a copy: a fraction of the contrast, plus 8-bit levels.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 0.04, 0.3
MAX_COPY_COUNT = 8  # More matches than this are a static scene, such as a fixed camera's.
_BATCH_SIZE = 4096

# Stored signatures depend on these values, so they come from a hash, not a random generator.
_WEIGHT_COUNT = THUMBNAIL_BYTES * _SIGNATURE_SIZE
_RANDOM_BYTES = np.frombuffer(hashlib.shake_256(b"foveate").digest(_WEIGHT_COUNT), "u1")
_RANDOM_SIGNS = (_RANDOM_BYTES % 2 * np.float32(2) - 1).reshape(THUMBNAIL_BYTES, -1)
_PROJECTION_MATRIX = _RANDOM_SIGNS / np.float32(np.sqrt(_WEIGHT_COUNT))


@dataclass(frozen=True, eq=False)
class ImageHashIndex:
    """Exact and perceptual hashes of a set of images. No image can be reconstructed from them.

    Attributes:
        hashes: 64 bits of the SHA-256 of each file, or of each image's candidate boxes.
        signatures: Random projections of thumbnails, [N, 16]. Their Euclidean distance estimates
            the thumbnails' RMS difference, so it finds re-encoded and resized copies.
    """

    hashes: NDArray[np.int64]
    signatures: NDArray[np.float16]

    @classmethod
    def from_samples(cls, samples: Sequence[Sample], scan: ImageScan) -> Self:
        hashes = [value for sample in samples if (value := _hash_sample(sample, scan))]
        paths = (sample.path for sample in samples if _has_signature(sample, scan))
        thumbnails = {scan.digests[path]: scan.thumbnails[path] for path in paths}
        batches = map(stack_thumbnails, batched(thumbnails.values(), _BATCH_SIZE))
        projections = (pixels @ _PROJECTION_MATRIX for pixels in batches)
        signatures = np.vstack([np.empty((0, _SIGNATURE_SIZE)), *projections], dtype=np.float16)
        return cls(np.unique(np.array(hashes, np.int64)), np.unique(signatures, axis=0))

    def merge_index(self, other: Self) -> Self:
        signatures = np.unique(np.concatenate([self.signatures, other.signatures]), axis=0)
        return type(self)(np.union1d(self.hashes, other.hashes), signatures)

    def find_copies(self, samples: Sequence[Sample], scan: ImageScan) -> NDArray[np.bool_]:
        """Return a mask of the samples that are in the index, in any encoding or orientation."""
        hashes = np.array([_hash_sample(sample, scan) for sample in samples], np.int64)
        is_copy = np.isin(hashes, self.hashes)
        indices = [i for i in np.flatnonzero(~is_copy).tolist() if _has_signature(samples[i], scan)]
        if indices and len(self.signatures):
            thumbnails = (scan.thumbnails[samples[i].path] for i in indices)
            is_copy[indices] = self._match_thumbnails(thumbnails)
        return is_copy

    def _match_thumbnails(self, thumbnails: Iterable[bytes]) -> NDArray[np.bool_]:
        from scipy.spatial import KDTree  # Deferred: the import is slow.

        tree, batch_counts = KDTree(self.signatures), []
        for pixels in map(stack_thumbnails, batched(thumbnails, _BATCH_SIZE)):
            radii = _RELATIVE_TOLERANCE * subtract_mean_color(pixels).std(1) + _ABSOLUTE_TOLERANCE
            queries = (pixels[:, order] @ _PROJECTION_MATRIX for order in ORIENTATION_PERMUTATIONS)
            counts = [
                tree.query_ball_point(points, radii, return_length=True) for points in queries
            ]
            batch_counts.append(np.max(counts, axis=0))
        match_counts = np.concatenate(batch_counts)
        return (match_counts > 0) & (match_counts <= MAX_COPY_COUNT)


def truncate_digest(digest: str) -> int:
    """Return the first 64 bits of the hexadecimal `digest`, as a signed integer."""
    return int.from_bytes(bytes.fromhex(digest[:16]), signed=True)


def _has_signature(sample: Sample, scan: ImageScan) -> bool:
    """Return False for unreadable images, and for rasters, whose thumbnails are auto-scaled."""
    return sample.path in scan.thumbnails and sample.path not in scan.raster_statistics


def _hash_sample(sample: Sample, scan: ImageScan) -> int:
    """Return the 64-bit hash of the sample's candidates or image file, or 0 if it is unreadable."""
    if sample.candidates:
        boxes, scores, _ = sample.candidates
        label_bytes = ascii((sample.path.name, sample.boxes)).encode()
        hash_input = boxes.tobytes() + scores.tobytes() if len(scores) else label_bytes
        digest = hashlib.sha256(hash_input).hexdigest()
    else:
        digest = scan.digests.get(sample.path, "")
    return truncate_digest(digest)
