"""Whether to train in episodes, and the split into training, reward and validation examples."""

import random
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from foveate.data.splits import select_holdout_indices
from foveate.tasks.classify.examples import Example, count_examples_by_class, list_classes
from foveate.tasks.classify.settings import ClassifySettings

_MIN_HELD_OUT_CLASSES, _MAX_HELD_OUT_EXAMPLES = 5, 2500

type _Split = tuple[list[Example], list[Example]]


class TrainingPlan(NamedTuple):
    """Disjoint subsets of the examples. With `holds_out_classes`, they share no class either."""

    episodic: bool
    holds_out_classes: bool
    training: list[Example]
    reward_examples: list[Example]
    validation: list[Example]

    @property
    def subsets(self) -> tuple[list[Example], ...]:
        return self.training, self.reward_examples, self.validation

    def is_trainable(self, shot: int) -> bool:
        """Return whether every subset has two classes with enough examples."""
        counts = list(map(count_examples_by_class, self.subsets))
        if self.episodic:
            return all(sum(count > shot for count in x.values()) > 1 for x in counts)
        return all(len(x) > 1 and x.keys() <= counts[0].keys() for x in counts)

    def __str__(self) -> str:
        unit = "classes" if self.holds_out_classes else "examples"
        sizes = [len(list_classes(x) if self.holds_out_classes else x) for x in self.subsets]
        return (
            f"{'Episodic' if self.episodic else 'Plain'} training on {sizes[0]} "
            f"{unit}. Another {sizes[1]} give the reward, "
            f"and {sizes[2]} more select the checkpoint."
        )


def create_plan(
    examples: list[Example], validation_examples: list[Example], settings: ClassifySettings
) -> TrainingPlan:
    """Split `examples`. If `validation_examples` have new classes, half give the reward."""
    episodic, fraction = is_episodic(examples, settings), settings.training.validation_share
    generator, training_classes = random.Random(settings.training.seed), set(list_classes(examples))
    novel_examples = [x for x in validation_examples if x.class_name not in training_classes]
    if episodic and len(list_classes(novel_examples)) >= 2 * _MIN_HELD_OUT_CLASSES:
        reward, validation = _hold_out_classes(novel_examples, 0.5, generator)
        return TrainingPlan(True, True, examples, reward, validation)

    validation = [x for x in validation_examples if x.class_name in training_classes]
    has_enough_classes = fraction * len(training_classes) >= _MIN_HELD_OUT_CLASSES
    holds_out_classes = episodic and not validation and has_enough_classes
    hold_out = _hold_out_classes if holds_out_classes else hold_out_images
    if not validation:
        examples, validation = hold_out(examples, fraction, generator)
        fraction /= 1 - fraction
    training, reward = hold_out(examples, fraction, generator)
    if not (
        reward or holds_out_classes
    ):  # One group is left. Only validation needs a separate group.
        training, reward = hold_out_images(examples, fraction, generator, by_group=False)
    return TrainingPlan(episodic, holds_out_classes, training, reward, validation)


def is_episodic(examples: Sequence[Example], settings: ClassifySettings) -> bool:
    if settings.mode != "auto":
        return settings.mode == "episodic"
    if settings.backbone.tune:
        return settings.learner != "linear"
    counts, episodes = count_examples_by_class(examples).values(), settings.episodes
    return len(counts) >= episodes.min_classes and median(counts) <= episodes.max_class_size


def _hold_out_classes(examples: list[Example], fraction: float, generator: random.Random) -> _Split:
    """Hold out `fraction` of the classes that have more than one example, sampled uniformly."""
    class_sizes = count_examples_by_class(examples)
    eligible_classes = sorted(name for name, size in class_sizes.items() if size > 1)
    names = set(generator.sample(eligible_classes, round(fraction * len(eligible_classes))))
    return _partition_examples(examples, [example.class_name in names for example in examples])


def hold_out_images(
    examples: list[Example], fraction: float, generator: random.Random, by_group: bool = True
) -> _Split:
    fraction = min(fraction, _MAX_HELD_OUT_EXAMPLES / len(examples))
    labels = [[example.class_name] for example in examples]
    groups = [example.group if by_group else example.path for example in examples]
    indices = select_holdout_indices(labels, groups, fraction, generator.getrandbits(32))
    return _partition_examples(examples, [index in indices for index in range(len(examples))])


def _partition_examples(examples: list[Example], is_held_out: list[bool]) -> _Split:
    split: _Split = [], []
    for example, flag in zip(examples, is_held_out, strict=True):
        split[flag].append(example)
    return split
