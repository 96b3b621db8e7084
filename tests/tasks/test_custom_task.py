"""A complete task in one file, which counts the tags of an image. It changes nothing in engine/."""

from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from tag_data import draw_tag_image
from torch import Tensor, nn

import foveate
from foveate.api import TASKS
from foveate.engine.device import fork_seeded_rng
from foveate.engine.feature_extractor import FeatureExtractor, list_image_files
from foveate.engine.model import Model, ModelState
from foveate.engine.predictor import Predictor
from foveate.engine.settings import BackboneSettings, TaskSettings, TrainingSettings
from foveate.engine.time_budget import TimeFraction
from foveate.engine.training_data import select_readable_samples
from foveate.engine.training_loop import Objective, Stage
from foveate.tables import Evaluation, Table
from foveate.tasks.protocol import Task


class CountSettings(TaskSettings):
    max_count: int = 2
    """Each count from 0 to this is a class."""
    backbone: BackboneSettings = BackboneSettings(name="resnet18.a1_in1k", sizes=(64,), stride=8)
    training: TrainingSettings = TrainingSettings(epochs=4, batch_size=16, learning_rate=0.03)


class CountOutput(NamedTuple):
    logits: Tensor


@dataclass(frozen=True)
class CountEvaluation(Evaluation):
    accuracy: float

    def headline(self):
        return {"accuracy": self.accuracy}

    def to_json(self):
        return self.headline()

    def tables(self):
        return [Table.from_record("Counting", self.headline())]


def get_targets(dataset):
    return torch.tensor([len(sample.tags) for sample in dataset.samples])


def create_head(settings, extractor):
    backbone = extractor.get_backbone()
    with fork_seeded_rng(settings.training.seed):
        return nn.Linear(backbone.channels, settings.max_count + 1).to(backbone.device)


@dataclass(frozen=True, eq=False, kw_only=True)
class Counter(Model):
    """Training, validation, `predict` and `evaluate` all run `forward`."""

    task = "count"

    head: nn.Linear

    def forward(self, images):
        features = self.extractor(images, self.extractor.views[0])
        return CountOutput(self.head(features.embedding))

    @property
    def predictor(self):
        return Predictor(self.extractor.load_image, self.forward, self.extractor.batch_size)

    def predict(self, pictures, *, threshold=None):
        return self.predictor.predict(pictures, lambda _, output: output.logits.argmax().item())

    def evaluate_dataset(self, dataset, threshold=None):
        dataset = select_readable_samples(dataset)
        counts = self.predictor.compute_outputs(list_image_files(dataset)).logits.argmax(1)
        return CountEvaluation((counts == get_targets(dataset)).float().mean().item()), None

    def get_state(self):
        return ModelState({"head": self.head.state_dict()}, validation_metrics={})

    @classmethod
    def from_state(cls, saved_model, device):
        settings, image_loader = (
            CountSettings(**saved_model.metadata.settings),
            saved_model.metadata.preprocessing,
        )
        extractor = FeatureExtractor.from_settings(
            settings.backbone, image_loader, device, is_restoring=True
        )
        head = create_head(settings, extractor)
        head.load_state_dict(saved_model.tensors["head"])
        return cls(classes=(), settings=settings, extractor=extractor, head=head)

    # This task has no thresholds, and so stores no validation scores to refit them on.

    @property
    def thresholds(self):
        return {}

    def refit_thresholds(self, target):
        return self

    def evaluate_validation(self):
        return None


class CountObjective(Objective):
    monitor = "accuracy"

    def __init__(self, model, data):
        files = list_image_files(data.training)
        super().__init__(model.settings, [file.digest for file in files])
        self.head = model.head  # Only submodules are trained and checkpointed.
        self.model, self.files, self.validation = model, files, data.validation
        self.targets = get_targets(data.training).to(model.head.weight.device)

    def forward(self, indices):
        images = self.model.extractor.load_images(self.files[index] for index in indices)
        loss = nn.functional.cross_entropy(self.model.forward(images).logits, self.targets[indices])
        return loss, {"loss": loss}

    def compute_validation_metrics(self):
        return self.model.evaluate_dataset(self.validation)[0].headline() if self.validation else {}


def fit_counter(training, validation, settings, trainer):
    image_loader = trainer.image_scan.fit_image_loader(training.paths, training.samples)
    extractor = FeatureExtractor.from_settings(settings.backbone, image_loader, trainer.device)
    data = trainer.prepare_data(training, validation, extractor, settings.training)
    head = create_head(settings, extractor)
    model = Counter(classes=(), settings=settings, extractor=extractor, head=head)
    objective = CountObjective(model, data)
    trainer.run_stage(Stage("training", objective, settings.training, TimeFraction.FINAL_TRAINING))
    return model, None


# `foveate export` and `foveate demo` would need the last two arguments.
COUNT = Task(Counter, CountSettings, {"default": {}}, fit_counter, None, None)


def test_custom_task_trains_resumes_saves_loads_and_evaluates(
    tag_labels, tag_test_labels, device, interrupt_training, tmp_path, monkeypatch
):
    monkeypatch.setitem(TASKS, COUNT.name, f"{__name__}:COUNT")
    with interrupt_training():
        foveate.train("count", tag_labels, out=tmp_path, device=device)
    trained = foveate.train("count", tag_labels, out=tmp_path, device=device, resume=True)
    model = foveate.load(tmp_path, device=device)
    assert model.history == trained.history and len(model.history["training"]) == 4
    assert list(
        model.predict([draw_tag_image(), draw_tag_image((9, 9)), draw_tag_image((9, 9), (99, 60))])
    ) == [0, 1, 2]
    assert model.evaluate(tag_test_labels).accuracy == pytest.approx(1, abs=0.1)
