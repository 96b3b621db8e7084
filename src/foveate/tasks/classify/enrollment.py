"""The state of a classifier that changes when classes are enrolled."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from foveate.console import format_items, logger
from foveate.metrics.classification import ClassifyEvaluation
from foveate.tasks.classify.calibration import CalibrationSet
from foveate.tasks.classify.examples import Example, encode_labels
from foveate.tasks.classify.exemplars import Exemplars, sample_exemplar_rows
from foveate.tasks.classify.extractor import ClassifierExtractor
from foveate.tasks.classify.gallery import Gallery
from foveate.tasks.classify.metric_cosines import MIN_CALIBRATION_COUNT, MetricCosines
from foveate.tasks.classify.rejection import RejectionRule

_MIN_DOMAIN_SCORE = -2.0


@dataclass(frozen=True)
class Enrollment:
    """The gallery and its calibration.

    Attributes:
        example_ids: For each class, a hash of each of its examples.
        cohorts: Each class's cohort id. The classes of a cohort share their threshold calibration.
        calibration_count: The number of held-out examples that `logit_scale` was fitted to.
        validation: The metrics of the latest held-out examples.
        exemplars: None if `cosines` alone set the thresholds: for a tuned backbone, which has
            overfitted its training examples, and for classes saved in format 1.
        outliers: Embeddings of noise and blank images. Present whenever `exemplars` is.
    """

    gallery: Gallery
    example_ids: Mapping[str, Sequence[int]] = field(default_factory=dict)
    cohorts: Mapping[str, int] = field(default_factory=dict)
    cosines: MetricCosines = field(default_factory=MetricCosines.create_empty)
    logit_scale: float = 1.0
    calibration_count: int = 0
    validation: ClassifyEvaluation | None = None
    exemplars: Exemplars | None = None
    outliers: Tensor | None = None

    @cached_property
    def rejection_rule(self) -> RejectionRule | None:
        if self.exemplars is None or self.outliers is None:
            return None
        cohorts, counts = torch.tensor([*self.cohorts.values()]), self.gallery.counts.cpu()
        return RejectionRule(self.exemplars, self.outliers, cohorts, counts, self.cosines)

    def compute_thresholds(self, recall: float) -> list[float]:
        if self.rejection_rule:
            return self.rejection_rule.compute_thresholds(recall)
        counts = self.gallery.counts.tolist()
        return self.cosines.compute_thresholds([*self.cohorts.values()], counts, recall)

    def remove_classes(self, names: Collection[str]) -> Self:
        """Return a copy without the classes `names`. All `cosines` are retained for calibration."""
        class_mask = torch.tensor([name not in names for name in self.gallery.classes])
        gallery = self.gallery.select_classes(class_mask)
        return replace(
            self,
            gallery=gallery,
            example_ids={name: self.example_ids[name] for name in gallery.classes},
            cohorts={name: self.cohorts[name] for name in gallery.classes},
            validation=None,
            exemplars=self.exemplars and self.exemplars.select_classes(class_mask),
        )

    def select_new_examples(self, examples: Sequence[Example]) -> list[Example]:
        """Return the `examples` that are not enrolled in their class yet.

        An example enrolled twice would be validated against itself, and raise the thresholds.
        """
        ids_by_class = {name: set(ids) for name, ids in self.example_ids.items()}
        new_examples = [
            x for x in examples if _compute_example_id(x) not in ids_by_class.get(x.class_name, ())
        ]
        if len(new_examples) < len(examples):
            logger.info(f"{len(examples) - len(new_examples)} examples are enrolled already.")
        all_ids = set().union(*ids_by_class.values())
        if file_names := [x.path.name for x in new_examples if _compute_example_id(x) in all_ids]:
            logger.warning(
                f"These remain examples of another class too: {format_items(file_names)}."
            )
        return new_examples

    @torch.no_grad()
    def add_examples(
        self,
        extractor: ClassifierExtractor,
        classes: Sequence[str],
        examples: Sequence[Example],
        embeddings: Tensor,
        calibration_set: CalibrationSet,
    ) -> Self:
        """Return a copy with `examples` and `classes` added, calibrated on `calibration_set`."""
        gallery, network = self.gallery.add_classes(classes), extractor.network
        labels = encode_labels(examples, gallery.classes).to(network.device)
        example_ids = {name: [*self.example_ids.get(name, ())] for name in gallery.classes}
        for example in examples:
            example_ids[example.class_name].append(_compute_example_id(example))

        exemplars, outliers = self.exemplars, self.outliers
        if not (self.example_ids or network.is_backbone_trainable):
            exemplars = Exemplars.create_empty(network.embedding_dim)
            outliers = extractor.embed_outliers() if outliers is None else outliers
        if exemplars:
            new_exemplars = _sample_exemplars(examples, embeddings, labels.cpu())
            exemplars = exemplars.concatenate_rows(new_exemplars).subsample_classes()
        cohort = self._select_cohort(embeddings, labels)
        held_out_cohorts = [
            self.cohorts.get(x.class_name, cohort) for x in calibration_set.examples
        ]
        predictions = calibration_set.list_predictions(self.logit_scale)
        confusion = Counter((example.class_name, name) for example, name, _ in predictions)
        if not (exemplars or predictions or len(self.cosines.values)):
            logger.info(
                "No class has two images to calibrate on, so no image will be rejected as unknown."
            )
        elif len(gallery.classes) == 1:
            logger.info(
                "With one class, only clearly different images are rejected as unknown. "
                "To separate it from similar images, enroll a few of those as another class."
            )
        return replace(
            self._update_logit_scale(calibration_set),
            gallery=gallery.add_examples(network.metric(embeddings), labels),
            example_ids=example_ids,
            cohorts={name: self.cohorts.get(name, cohort) for name in gallery.classes},
            cosines=self.cosines.add_examples(
                calibration_set.cosines_by_shot_count, held_out_cohorts
            ),
            validation=ClassifyEvaluation(calibration_set.classes, confusion, {})
            if confusion
            else None,
            exemplars=exemplars,
            outliers=outliers,
        )

    def get_state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        fitted_parameters: dict[str, Any] = {"logit_scale": self.logit_scale}
        fitted_parameters["calibration_count"] = self.calibration_count
        if self.validation:
            confusion = [[*pair, count] for pair, count in self.validation.confusion.items()]
            fitted_parameters["validation_classes"] = self.validation.classes
            fitted_parameters["confusion"] = confusion
        tensors = {
            "sums": self.gallery.sums,
            "counts": self.gallery.counts,
            "example_ids": torch.tensor([*chain(*self.example_ids.values())]),
            "cohorts": torch.tensor([*self.cohorts.values()]),
            "cosines": self.cosines.values,
            "cosine_cohorts": self.cosines.cohorts,
        }
        if self.exemplars and self.outliers is not None:
            tensors |= {f"exemplar_{name}": x for name, x in vars(self.exemplars).items()}
            tensors["outliers"] = self.outliers
        return fitted_parameters, tensors

    @classmethod
    def from_state(
        cls,
        classes: tuple[str, ...],
        fitted_parameters: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        device: torch.device,
    ) -> Self:
        example_ids = tensors["example_ids"].split(tensors["counts"].long().tolist())
        validation = exemplars = None
        if "confusion" in fitted_parameters:
            rows = fitted_parameters["confusion"]
            confusion = Counter({(target, prediction): count for target, prediction, count in rows})
            validation_classes = tuple(fitted_parameters["validation_classes"])
            validation = ClassifyEvaluation(validation_classes, confusion, {})
        if "outliers" in tensors:
            exemplars = Exemplars(*(tensors[f"exemplar_{x.name}"] for x in fields(Exemplars)))
        return cls(
            Gallery(classes, tensors["sums"].to(device), tensors["counts"].to(device)),
            {name: ids.tolist() for name, ids in zip(classes, example_ids, strict=True)},
            dict(zip(classes, tensors["cohorts"].tolist(), strict=True)),
            MetricCosines(tensors["cosines"], tensors["cosine_cohorts"]),
            fitted_parameters["logit_scale"],
            fitted_parameters["calibration_count"],
            validation,
            exemplars,
            tensors.get("outliers"),
        )

    def _select_cohort(self, embeddings: Tensor, labels: Tensor) -> int:
        """Return a new cohort id, or for few examples the id of a cohort of the same domain."""
        is_new = labels >= len(self.cohorts)
        has_few_shots = is_new.sum() - len(labels[is_new].unique()) < MIN_CALIBRATION_COUNT
        if self.exemplars and self.cohorts and is_new.any() and has_few_shots:
            cohorts = torch.tensor([*self.cohorts.values()])
            new_embeddings = embeddings[is_new].cpu()
            exemplars_by_cohort = {
                x: self.exemplars.select_classes(cohorts == x) for x in set(self.cohorts.values())
            }
            score, cohort = max(
                (exemplars.compute_domain_score(new_embeddings), cohort)
                for cohort, exemplars in exemplars_by_cohort.items()
            )
            if score >= _MIN_DOMAIN_SCORE:
                return cohort
        return 1 + max([0, *self.cohorts.values(), *self.cosines.cohorts.tolist()])

    def _update_logit_scale(self, calibration_set: CalibrationSet) -> Self:
        """Refit `logit_scale`, unless it is already fitted to enough examples."""
        count = len(calibration_set.examples) if len(calibration_set.classes) > 1 else 0
        has_more_examples = self.calibration_count < min(count, MIN_CALIBRATION_COUNT)
        if has_more_examples or (count >= MIN_CALIBRATION_COUNT and not self.cohorts):
            logit_scale, _ = calibration_set.fit_logit_scale()
            return replace(self, logit_scale=logit_scale, calibration_count=count)
        return self


def _sample_exemplars(examples: Sequence[Example], embeddings: Tensor, labels: Tensor) -> Exemplars:
    rows = sample_exemplar_rows(labels)
    # A group's id is that of its first example, which does not depend on file paths.
    first_examples = {example.group: example for example in reversed(examples)}
    group_ids = [_compute_example_id(first_examples[examples[row].group]) for row in rows.tolist()]
    unit_embeddings = functional.normalize(embeddings[rows].float().cpu())
    return Exemplars(unit_embeddings, labels[rows], torch.tensor(group_ids))


def _compute_example_id(example: Example) -> int:
    return int(example.digest[:15], 16)
