"""Keeping a training set's cached features on the device, instead of reading them for each step."""

from collections.abc import Sequence

import torch

from foveate.cache.feature_cache import CacheEntry
from foveate.engine.feature_extractor import FeatureExtractor, ImageFile, View
from foveate.models.backbone import BackboneOutput
from foveate.models.device_memory import move_to_device

_MAX_HOST_BYTES = 2**28
_FREE_CUDA_MEMORY_FRACTION = 0.25


class ResidentFeatures:
    """The features of `files`. Those that are read first stay in memory, up to `free_bytes`."""

    def __init__(self, extractor: FeatureExtractor, files: Sequence[ImageFile]) -> None:
        self.extractor, self.files = extractor, files
        self.device = extractor.get_backbone().device
        self.free_bytes: float = _MAX_HOST_BYTES
        if self.device.type == "cuda":
            self.free_bytes = _FREE_CUDA_MEMORY_FRACTION * torch.cuda.mem_get_info(self.device)[0]
        self._entries: dict[tuple[int, View], CacheEntry] = {}

    def load_batch(self, indices: Sequence[int], view: View) -> BackboneOutput:
        """Return the features of the files at `indices`. A tuned backbone computes them."""
        extractor = self.extractor
        missing_indices = [index for index in indices if (index, view) not in self._entries]
        images = extractor.load_images([self.files[index] for index in missing_indices], [view])
        if not extractor.is_frozen:
            return extractor(images, view)
        new_entries = {
            index: {name: move_to_device(tensor, self.device) for name, tensor in entry.items()}
            for index, entry in zip(
                missing_indices, extractor.extract_features(images, view), strict=True
            )
        }
        byte_count = sum(x.nbytes for entry in new_entries.values() for x in entry.values())
        # Uncached features depend on their batch, so a resumed run would keep other values.
        if byte_count <= self.free_bytes and not extractor.cache.is_write_disabled:
            self.free_bytes -= byte_count
            self._entries |= {(index, view): entry for index, entry in new_entries.items()}
        entries = [new_entries.get(index) or self._entries[index, view] for index in indices]
        return extractor.stack_entries(entries)
