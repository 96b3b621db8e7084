"""The candidates and ground truth of labeled images, as tensors."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from foveate.data.dataset import Dataset
from foveate.data.image import ImageLoader, read_upright_size
from foveate.engine.feature_extractor import FeatureExtractor, ImageFile
from foveate.engine.predictor import create_data_loader
from foveate.engine.training_data import select_readable_samples
from foveate.errors import FoveateError
from foveate.metrics.detection import create_box_targets
from foveate.nn import Candidates, Survivors, Truth
from foveate.ops.regions import compute_pooling_weights
from foveate.tasks.boxes.error_analysis import BoxErrorAnalysis, find_overlapping_candidates
from foveate.tasks.boxes.nms_comparison import NmsComparison


@dataclass(frozen=True)
class CandidateDataset:
    """Each image's candidates and targets, whose labels are indices into `classes`.

    Without an `extractor`, the digests of `files` are empty.
    """

    classes: Sequence[str]
    extractor: FeatureExtractor | None
    files: Sequence[ImageFile]
    candidates: Sequence[Candidates]
    targets: Sequence[Truth]

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, classes: Sequence[str], extractor: FeatureExtractor | None
    ) -> Self:
        if extractor:
            if missing_path := next((path for path in dataset.paths if not path.is_file()), None):
                remedy = "appearance=true needs the images, so pass their directory to --images"
                raise FoveateError(missing_path, "no such image", remedy)
            dataset = select_readable_samples(dataset)
        assert dataset.class_id_map
        label_by_id = {i: classes.index(name) for i, name in dataset.class_id_map.names.items()}
        candidates, digests = [], (dataset.digests or {}) if extractor else {}
        for sample in dataset.samples:
            assert sample.candidates
            boxes, scores, class_ids = sample.candidates
            labels = torch.tensor([label_by_id[i] for i in class_ids.tolist()], dtype=torch.long)
            candidates.append(Candidates(torch.from_numpy(boxes), torch.from_numpy(scores), labels))
        files = [ImageFile(path, digests.get(path, "")) for path in dataset.paths]
        targets = [create_box_targets(sample, classes) for sample in dataset.samples]
        return cls(classes, extractor, files, candidates, targets)

    def __len__(self) -> int:
        return len(self.files)

    @property
    def has_candidates(self) -> bool:
        return any(len(image.scores) for image in self.candidates)

    @property
    def has_targets(self) -> bool:
        return any(image.is_evaluated.any() for image in self.targets)

    def select_images(self, indices: Sequence[int]) -> Self:
        return replace(
            self,
            files=[self.files[index] for index in indices],
            candidates=[self.candidates[index] for index in indices],
            targets=[self.targets[index] for index in indices],
        )

    def load_inputs(self, device: torch.device) -> Iterator[Candidates]:
        return load_inputs(self.candidates, self.files, self.extractor, device)

    def compute_digest(self) -> str:
        digest = hashlib.sha256()
        for file, candidates, targets in zip(
            self.files, self.candidates, self.targets, strict=True
        ):
            digest.update(f"|{file.digest}".encode())
            for tensor in (*candidates[:3], *targets):
                digest.update(tensor.numpy().tobytes())
        return digest.hexdigest()

    def create_error_analysis(
        self, survivors: Sequence[Survivors], comparison: NmsComparison
    ) -> BoxErrorAnalysis:
        paths = [file.path for file in self.files]
        legend = (
            "Green boxes are the labels, and blue ones the candidates that overlap a detection."
        )
        if not paths[0].is_file():
            legend += " Pass --images to draw them on their images."
        find_related_boxes = partial(find_overlapping_candidates, self.candidates)
        return BoxErrorAnalysis(
            self.classes,
            paths,
            self.targets,
            survivors,
            comparison,
            find_related_boxes,
            ImageLoader(),
            legend,
        )


def load_inputs(
    candidates_by_image: Iterable[Candidates],
    sources: Sequence[Any],
    extractor: FeatureExtractor | None,
    device: torch.device,
) -> Iterator[Candidates]:
    """Yield each image's candidates on `device`. An `extractor` adds each box's mean feature."""
    device_candidates = (candidates.to(device) for candidates in candidates_by_image)
    if not extractor:
        yield from device_candidates
        return
    if any(source is None for source in sources):
        remedy = "Pass the directory of the images to --images, or in Python pass picture="
        raise FoveateError("this model", "has appearance=true, and an image is missing", remedy)
    for batch in create_data_loader(extractor.load_image, sources, extractor.batch_size):
        feature_maps = extractor(batch, extractor.views[0]).feature_map
        for image, feature_map, candidates in zip(
            batch, feature_maps, device_candidates, strict=False
        ):
            # An image whose features are cached is not decoded.
            size = (
                read_upright_size(Path(str(image.source)))
                if image.digest
                else image.resized_image.original_size
            )
            boxes = (candidates.boxes / candidates.boxes.new_tensor(size).tile(2)).clamp(0, 1)
            weights = compute_pooling_weights(boxes, *feature_map.shape[:2])[:, 0]
            yield candidates._replace(appearance=weights @ feature_map.flatten(0, 1))
