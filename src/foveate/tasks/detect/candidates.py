"""From images to their candidate boxes: one pass, or a glance and the windows that it selects."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.cache.feature_cache import CacheEntry
from foveate.console import logger
from foveate.engine.feature_extractor import FeatureExtractor, ImageInput, batch_by_shape
from foveate.models.detector.enrolled import EnrolledNetwork
from foveate.models.detector.necks import DetectorInput
from foveate.models.detector.network import DetectorNetwork
from foveate.models.detector.proposers import MAX_PROPOSALS
from foveate.models.detector.second_stage import DetectorOutput
from foveate.models.detector.windows import WindowNetwork
from foveate.nn import Candidates
from foveate.tasks.detect.extractor import GlanceExtractor

_MAX_BATCH_SIZE = 16
_CPU_BATCH_PIXEL_COUNT = 600_000  # Larger activations do not fit the CPU's caches.


class ImageCandidates(NamedTuple):
    """One image's `candidates`, and the `windows` [T, 4] that were visited for them.

    Attributes:
        size: The width and height of the resized image, whose pixels are the boxes' unit.
        output: The network's output for the whole image, as a batch of one.
    """

    candidates: Candidates
    windows: Tensor
    size: Tensor
    output: DetectorOutput


@dataclass(frozen=True)
class CandidateGenerator:
    """Runs the network on each image, and on its windows if there is a `window_network`.

    Attributes:
        fixed_windows: The indices of the windows to visit, by the image's digest. By default the
            policy selects up to `max_glimpses` of them.
    """

    extractor: FeatureExtractor
    network: DetectorNetwork
    window_network: WindowNetwork | None = None
    average_flips: bool = False
    return_attention: bool = False
    max_glimpses: int | None = None
    fixed_windows: Mapping[str | None, Tensor] | None = None

    @property
    def batch_size(self) -> int:
        if self.extractor.backbones:
            return min(self.extractor.batch_size, _MAX_BATCH_SIZE)
        return 1 if self.network.device.type == "cpu" else 4

    @torch.no_grad()
    def __call__(self, images: Sequence[ImageInput]) -> list[ImageCandidates]:
        entries = self.extractor.extract_features(images, self.extractor.views[0])
        outputs = self._run_network(entries, self.return_attention)
        if self.window_network:
            return self._visit_windows(self.window_network, images, entries, outputs)
        sizes = (torch.tensor(entry["pixels"].shape[1::-1]) for entry in entries)
        return [
            ImageCandidates(output.list_candidates()[0], torch.zeros(0, 4), size, output)
            for output, size in zip(outputs, sizes, strict=True)
        ]

    def select_windows(self, network: WindowNetwork, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the indices that the policy selects, and all indices to visit, with those first.

        The policy does not know enrolled classes, so every window is visited for them.
        """
        selected_indices = network.select_windows(scores, self.max_glimpses)
        if not isinstance(self.network, EnrolledNetwork):
            return selected_indices, selected_indices
        return selected_indices, network.select_windows(scores, self.max_glimpses, ignore_cost=True)

    def filter_window_candidates(
        self, candidates: Candidates, is_selected: Tensor | bool
    ) -> Candidates:
        """Keep only the enrolled classes of a window that the policy has not selected."""
        if not isinstance(self.network, EnrolledNetwork):
            return candidates
        is_kept = (candidates.labels >= self.network.class_count) | is_selected
        return candidates.select_rows(is_kept.nonzero()[:, 0])

    def _visit_windows(
        self,
        network: WindowNetwork,
        images: Sequence[ImageInput],
        glances: Sequence[CacheEntry],
        outputs: Sequence[DetectorOutput],
    ) -> list[ImageCandidates]:
        device, plans = self.network.device, []
        for image, glance, output in zip(images, glances, outputs, strict=True):
            feature_map = glance["feature_map"].to(device)
            grid = network.layout.make_grid(feature_map.shape[0], feature_map.shape[1], device)
            if self.fixed_windows is None:
                scores, _ = network(feature_map, output.boxes[0], output.objectness[0])
                selected_indices, indices = self.select_windows(network, scores)
            else:
                selected_indices = indices = self.fixed_windows[image.digest]
            plans.append((image, grid, grid.windows[indices], len(selected_indices), output))

        visits = [(image, window) for image, _, windows, *_ in plans for window in windows]
        window_candidates, results = self._detect_in_windows(visits), []
        for _, grid, windows, selected_count, output in plans:
            candidates = output.list_candidates()[0]
            parts = [network.place_glance_candidates(candidates, grid, windows[:selected_count])]
            for index, window in enumerate(windows):
                candidates = network.place_window_candidates(next(window_candidates), grid, window)
                parts.append(self.filter_window_candidates(candidates, index < selected_count))
            candidates = Candidates.concatenate_parts(parts)
            results.append(ImageCandidates(candidates, windows.cpu(), grid.size.cpu(), output))
        return results

    def _detect_in_windows(
        self, visits: Sequence[tuple[ImageInput, Tensor]]
    ) -> Iterator[Candidates]:
        assert isinstance(self.extractor, GlanceExtractor)
        for batch in batched(visits, _MAX_BATCH_SIZE):
            images, windows = zip(*batch, strict=True)
            entries = self.extractor.extract_windows(images, torch.stack(windows))
            yield from (output.list_candidates()[0] for output in self._run_network(entries))

    def _run_network(
        self, entries: Sequence[CacheEntry], return_attention: bool = False
    ) -> list[DetectorOutput]:
        """Return each entry's output as a batch of one. Entries of one shape run together."""
        pixels, device, outputs = [entry["pixels"] for entry in entries], self.network.device, {}
        names = [name for name in ("pixels", "feature_map") if name in entries[0]]
        batch_size = len(entries)
        if device.type == "cpu":
            batch_size = max(1, _CPU_BATCH_PIXEL_COUNT // pixels[0][..., 0].numel())
        for batch in batch_by_shape(pixels, batch_size):
            stacks = (torch.stack([entries[i][name].to(device) for i in batch]) for name in names)
            output = self.network(DetectorInput(*stacks), self.average_flips, return_attention)
            if output.attention.shape[1] == MAX_PROPOSALS:
                logger.warning(
                    f"An image has the maximum of {MAX_PROPOSALS} proposals. Consider --tile."
                )
            for row, index in enumerate(batch):
                outputs[index] = DetectorOutput._make(x[row, None] for x in output)
        return [outputs[index] for index in range(len(entries))]
