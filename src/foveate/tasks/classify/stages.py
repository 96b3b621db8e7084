"""The stages that train a classifier's network: its attention, and then its metric."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor, nn

from foveate.console import logger
from foveate.engine.time_budget import TimeFraction
from foveate.engine.trainer import Trainer
from foveate.engine.training_loop import Stage
from foveate.nn import SecondLook
from foveate.nn.linear_metric import LinearMetric
from foveate.tasks.classify.calibration import CalibrationSet, assign_folds, cross_validate
from foveate.tasks.classify.examples import (
    Example,
    encode_labels,
    interleave_examples,
    list_classes,
)
from foveate.tasks.classify.extractor import ClassifierExtractor
from foveate.tasks.classify.gallery import Gallery
from foveate.tasks.classify.objective import (
    AttentionObjective,
    EmbeddedExamples,
    ExampleSource,
    MetricObjective,
)
from foveate.tasks.classify.plan import TrainingPlan


class ClassifierStages:
    """Trains a network on `examples`. `classes` lists their classes, then validation-only ones."""

    def __init__(
        self,
        extractor: ClassifierExtractor,
        classes: Sequence[str],
        examples: list[Example],
        trainer: Trainer,
    ) -> None:
        self.extractor, self.classes, self.examples = extractor, classes, examples
        self.network, self.settings, self.trainer = extractor.network, extractor.settings, trainer
        self.embeddings = torch.zeros(0, self.network.embedding_dim)
        self.row_by_example: dict[Example, int] = {}

    def whiten_metric(self, validation: list[Example]) -> CalibrationSet:
        """Fit the metric in closed form. Without `validation`, cross-validate it."""
        self.embed_examples(validation)
        calibration_set = self._select_glance_weight()
        validation = self.get_embedded_examples(validation).examples
        if not validation:  # Each fold overwrites the whitening, so this comes first.
            calibration_set = calibration_set or self._cross_validate_whitening()
        examples, embeddings = self.get_embedded_examples(self.examples)
        self._fit_whitening(embeddings, encode_labels(examples, self.classes).to(embeddings.device))
        if calibration_set and not validation:
            return calibration_set
        return self._classify_queries(self.examples, validation, use_folds=False)

    def train_network(self, plan: TrainingPlan) -> CalibrationSet:
        """Run every stage, and return the predictions for `plan.validation`."""
        self._train_attention(plan)
        self.embed_examples(plan.validation)
        enrolled_examples, is_frozen = set(self.examples), not self.settings.backbone.tune
        training = [x for x in (*plan.training, *plan.reward_examples) if x in enrolled_examples]
        best_epoch = self._train_metric(plan, training) if is_frozen else 0
        support = (
            []
            if plan.holds_out_classes and plan.validation[0] not in enrolled_examples
            else training
        )
        calibration_set = self._classify_queries(
            support, plan.validation, use_folds=plan.holds_out_classes
        )
        if is_frozen and len(training) < len(enrolled_examples):
            objective = self._create_metric_objective(plan, self.examples, [])
            if best_epoch:
                count = len(objective.labels)
                self.trainer.run_refit(objective, objective.training_settings, count, best_epoch)
        return calibration_set

    def get_embedded_examples(self, examples: Sequence[Example]) -> EmbeddedExamples:
        """Return the `examples` that were embedded within the time limit, with their embeddings."""
        examples = [example for example in examples if example in self.row_by_example]
        rows = [self.row_by_example[example] for example in examples]
        is_prefix = rows == list(range(len(rows)))  # A prefix needs no copy.
        return EmbeddedExamples(examples, self.embeddings[slice(len(rows)) if is_prefix else rows])

    def embed_examples(self, validation: list[Example]) -> None:
        """Fill `self.embeddings` within the time limit, with at least one example of each class."""
        examples = list(dict.fromkeys([*self.examples, *validation]))
        required_examples = {example.class_name: example for example in self.examples}.values()
        if self.trainer.time_budget.is_limited:
            examples = list(dict.fromkeys([*required_examples, *interleave_examples(examples)]))
        self.network.eval()
        deadline = self.trainer.allocate_deadline(TimeFraction.FEATURE_EXTRACTION)
        self.embeddings = self.extractor.embed_examples(examples, deadline, len(required_examples))
        self.row_by_example = {x: row for row, x in enumerate(examples[: len(self.embeddings)])}
        if len(self.row_by_example) < len(examples):
            self.trainer.report_omitted_images(len(self.row_by_example), len(examples))

    def _fit_whitening(self, embeddings: Tensor, labels: Tensor) -> None:
        assert isinstance(self.network.metric, LinearMetric)
        self.network.metric.fit_whitening(embeddings, labels, self.settings.between_class_weight)

    def _create_gallery(self, examples: Sequence[Example]) -> Gallery:
        gallery = Gallery.create_empty(self.network.embedding_dim, self.network.device)
        return gallery.add_classes(list_classes(examples, self.classes))

    def _cross_validate_whitening(self) -> CalibrationSet:
        embedded_examples = self.get_embedded_examples(self.examples)
        gallery = self._create_gallery(embedded_examples.examples)
        return cross_validate(
            self.network, gallery, *embedded_examples, fit_projection=self._fit_whitening
        )

    def _classify_queries(
        self, support: list[Example], queries: list[Example], use_folds: bool
    ) -> CalibrationSet:
        """Classify `queries` against `support`, and with `use_folds` against each other too."""
        support = self.get_embedded_examples(support).examples
        queries = self.get_embedded_examples(queries).examples
        if not queries:
            support = []
            queries = self.get_embedded_examples(self.examples).examples
            use_folds = True
        examples, embeddings = self.get_embedded_examples(
            sorted({*support, *queries}, key=self.row_by_example.__getitem__)
        )
        indices = {example: index for index, example in enumerate(examples)}
        folds = [[indices[queries[index]] for index in fold] for fold in assign_folds(queries)]
        folds = folds if use_folds else [[*chain(*folds)]]
        gallery = self._create_gallery(examples)
        return cross_validate(self.network, gallery, examples, embeddings, folds)

    def _select_glance_weight(self) -> CalibrationSet | None:
        """Set an automatic `glance_share` by cross-validation, and return its predictions.

        The glance embedding adds the context outside the window, but dilutes the window's detail.
        """
        attention = self.settings.attention
        examples = self.get_embedded_examples(self.examples).examples
        is_automatic = (
            isinstance(self.network.attention.policy, SecondLook)
            and attention.glance_share == "auto"
        )
        if not (is_automatic and 1 < len(list_classes(examples)) < len(examples)):
            return None
        window_embeddings = self.embeddings
        glance_embeddings = self.extractor.embed_images([*self.row_by_example])
        calibration_sets = {}

        def compute_loss(weight: float) -> float:
            self.embeddings = window_embeddings + weight * glance_embeddings
            calibration_sets[weight] = self._cross_validate_whitening()
            return calibration_sets[weight].fit_logit_scale()[1]

        weight = self.trainer.select_candidate(attention.glance_weight_candidates, compute_loss)
        self.embeddings = window_embeddings + weight * glance_embeddings
        nn.init.constant_(self.network.attention.policy.get_parameter("glance_share"), weight)
        if weight:
            logger.info(f"Cross-validation selects attention.glance_share={weight}.")
        return calibration_sets[weight]

    def _train_attention(self, plan: TrainingPlan) -> None:
        settings, attention = self.settings, self.network.attention
        sources = [self._create_source(subset, plan.episodic) for subset in plan.subsets]
        plan = TrainingPlan(plan.episodic, plan.holds_out_classes, *(x.examples for x in sources))
        if not plan.is_trainable(settings.episodes.shot):
            logger.info("The time limit is too short to train the policy, which stays untrained.")
            return
        objective = AttentionObjective(self.classes, plan.episodic, sources)
        training_settings = objective.training_settings
        stage = Stage("attention", objective, training_settings, TimeFraction.TRAINING)
        if not settings.backbone.tune:
            objective.initialize_metric(sources[0].compute_embeddings())
            if not self.trainer.run_stage_if_it_improves(
                replace(stage, time_fraction=TimeFraction.AUXILIARY)
            ):
                logger.info("Training did not improve validation, so the policy stays untrained.")
            return
        if epochs := settings.policy.after_epochs:
            attention.steps = 0
            time_fraction = TimeFraction.TRAINING * epochs / (epochs + training_settings.epochs)
            pretraining_settings = training_settings.with_overrides({"epochs": epochs})
            pretraining_stage = Stage("backbone", objective, pretraining_settings, time_fraction)
            self.trainer.run_stage(pretraining_stage)
            attention.steps = settings.attention.steps
        # With the first stage's seed, the second would repeat its episodes and augmentations.
        seed = training_settings.seed + bool(epochs or settings.start_from)
        training_settings = training_settings.with_overrides({"seed": seed})
        self.trainer.run_stage(replace(stage, settings=training_settings))

    def _create_source(self, examples: list[Example], episodic: bool) -> ExampleSource:
        if self.settings.backbone.tune:
            return ExampleSource(self.extractor, examples)
        # The three subsets get equal sizes, since only the reward trains the policy.
        size, episodes = self.settings.policy.examples // 3, self.settings.episodes
        if episodic:  # With very many classes, use fewer, so that each can fill an episode.
            names = dict.fromkeys(x.class_name for x in reversed(interleave_examples(examples)))
            selected_classes = set([*names][: max(2, size // (episodes.shot + episodes.queries))])
            examples = [example for example in examples if example.class_name in selected_classes]
        min_size = len(list_classes(examples)) * (episodes.shot + 1 if episodic else 1)
        examples = interleave_examples(examples)[: max(size, min_size)]
        deadline = self.trainer.allocate_deadline(TimeFraction.AUXILIARY)
        source = ExampleSource(self.extractor, examples, deadline)
        self.trainer.training_record.progress.images_omitted |= len(source.examples) < len(examples)
        return source

    def _train_metric(self, plan: TrainingPlan, training: list[Example]) -> int:
        """Return the best epoch, or 0 if training does not improve on the whitening."""
        training = self.get_embedded_examples(training).examples
        validation = self.get_embedded_examples(plan.validation).examples
        objective = self._create_metric_objective(plan, training or self.examples, validation)
        plan = plan._replace(training=training, reward_examples=training, validation=validation)
        stage = Stage("metric", objective, objective.training_settings, TimeFraction.TRAINING / 2)
        return plan.is_trainable(
            self.settings.episodes.shot
        ) and self.trainer.run_stage_if_it_improves(stage)

    def _create_metric_objective(
        self, plan: TrainingPlan, training: list[Example], validation: list[Example]
    ) -> MetricObjective:
        subsets = self.get_embedded_examples(training), self.get_embedded_examples(validation)
        return MetricObjective(self.extractor, self.classes, plan.episodic, *subsets)
