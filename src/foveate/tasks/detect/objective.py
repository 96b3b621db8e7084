"""The detector's training loss: that of the proposals, the head and duplicate removal."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from foveate.data.dataset import Dataset
from foveate.engine.feature_extractor import list_image_files
from foveate.engine.training_loop import Objective
from foveate.metrics.detection import CocoPrecision
from foveate.models.detector.losses import TargetBatch
from foveate.models.detector.necks import DetectorInput
from foveate.models.precision import autocast_bfloat16
from foveate.nn.duplicate_removal import DEFAULT_RULE
from foveate.tables import Metrics
from foveate.tasks.detect.augmentation import Crop, augment_sample, collate_crops
from foveate.tasks.detect.candidates import CandidateGenerator
from foveate.tasks.detect.evaluation import list_targets
from foveate.tasks.detect.inference import DetectorInference
from foveate.tasks.detect.settings import DetectSettings
from foveate.tasks.detect.views import LabeledView, ViewLoader


class DetectObjective(Objective):
    """Trains the network of `generator`, on whole images and on its `fixed_windows`."""

    monitor = "validation_AP"

    def __init__(
        self, settings: DetectSettings, generator: CandidateGenerator, training: Dataset
    ) -> None:
        self.files, windows = list_image_files(training), generator.fixed_windows or {}
        self.windows = [
            (index, window_index)
            for index, file in enumerate(self.files)
            for window_index in windows.get(file.digest, torch.zeros(0)).tolist()
        ]
        super().__init__(settings, [*(file.digest for file in self.files), *map(str, self.windows)])
        self.settings, self.generator, self.dataset = settings, generator, training
        self.extractor, self.network = generator.extractor, generator.network
        self.loader = ViewLoader(self.extractor, training.classes)
        self.validation: Dataset | None = None  # Set by fit_detector after it times a pass.
        # An epoch's crops of an image cover about half of it, or more.
        size = settings.backbone.sizes[0]
        crop_count = max(1, round((size / (settings.augmentation.crop or size)) ** 2 / 2))
        self.example_count = len(self.windows) or len(self.files) * crop_count

    def forward(self, indices: list[int]) -> tuple[Tensor, dict[str, Tensor]]:
        batch = self.load_batch(indices)
        # torchvision's deformable convolution takes only float32.
        with autocast_bfloat16(self.network.device, not self.settings.backbone.deformable):
            losses = self.network.compute_losses(*batch)
        return torch.stack([*losses.values()]).sum(), losses

    def load_batch(self, indices: Sequence[int]) -> tuple[DetectorInput, TargetBatch, Tensor]:
        """Return inputs, targets and proposal counts. A count is proportional to the crop area."""
        crops, device = list(map(self._load_crop, indices)), self.network.device
        size = self.settings.glimpses.size or self.settings.backbone.sizes[0]
        area = size**2 if self.settings.augmentation.crop else 1
        fractions = (min(crop.pixels[..., 0].numel() / area, 1) for crop in crops)
        counts = [math.ceil(fraction * self.network.proposal_count) for fraction in fractions]
        targets = TargetBatch.collate_batch([crop.targets for crop in crops], device)
        return collate_crops(crops), targets, torch.tensor(counts, device=device)

    def evaluate_dataset(self, dataset: Dataset, average_flips: bool = False) -> Metrics:
        """Return the APs with a fixed rule, which is enough to compare epochs."""
        self.network.eval()
        generator, classes = (
            replace(self.generator, average_flips=average_flips),
            self.dataset.classes,
        )
        [detections], _ = DetectorInference(generator, [DEFAULT_RULE]).detect_dataset(dataset)
        targets = list_targets(dataset, classes)
        return CocoPrecision.from_detections(detections, targets, len(classes)).compute_ap_metrics()

    def compute_validation_metrics(self) -> Metrics:
        metrics = self.evaluate_dataset(self.validation) if self.validation else {}
        return {f"validation_{name}": metrics[name] for name in ("AP", "AP50") if metrics}

    def get_learning_rates(self) -> dict[nn.Parameter, float]:
        # The layers of duplicate removal are too narrow to gain from Muon.
        removal, rate = self.network.second_stage.removal, self.settings.training.learning_rate
        return dict.fromkeys(removal.parameters(), rate) if removal else {}

    def _load_crop(self, index: int) -> Crop:
        if not self.windows:
            view = self._load_image(index % len(self.files))
        elif torch.rand(()) < self.settings.glimpses.glance_probability:
            view = self._load_image(int(torch.randint(len(self.files), ())))
        else:
            index, window_index = self.windows[index]
            image = self.extractor.load_image(self.files[index])
            view = self.loader.load_window(image, self.dataset.samples[index], window_index)
        return augment_sample(*view, self.settings.augmentation, self.network.device)

    def _load_image(self, index: int) -> LabeledView:
        view = self.extractor.views[int(torch.randint(len(self.extractor.views), ()))]
        image = self.extractor.load_image(self.files[index], [view])
        return self.loader.load_image(image, self.dataset.samples[index], view)
