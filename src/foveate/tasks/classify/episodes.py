"""N-way K-shot episodes: sampling them, and a learner's accuracy on them."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate.console import format_items, logger
from foveate.engine.device import fork_seeded_rng
from foveate.errors import FoveateError
from foveate.nn import Learner
from foveate.tables import Table, TabularResult
from foveate.tasks.classify.examples import Example, encode_labels, list_classes

QUERY_COUNT = 15


class EpisodeIndices(NamedTuple):
    """An episode's example `indices`, support examples first, and their `labels` in 0..way-1."""

    indices: Tensor
    labels: Tensor
    support_count: int = 0


class EpisodeSampler:
    """Samples episodes from the classes that occur in more than `shot` images.

    Args:
        image_ids: Each example's image id, if examples are boxes. A class's support and query
            examples never come from the same image.
    """

    def __init__(
        self, labels: Tensor, way: int, shot: int, query_count: int, image_ids: Tensor | None = None
    ) -> None:
        self.image_ids = torch.arange(len(labels)) if image_ids is None else image_ids
        class_indices = labels.argsort(stable=True).split(labels.bincount().tolist())
        self.indices_by_class = [x for x in class_indices if len(self.image_ids[x].unique()) > shot]
        self.way = min(way, len(self.indices_by_class))
        self.shot = shot
        self.query_count = query_count

    def sample_episode(self) -> EpisodeIndices:
        class_indices = torch.randperm(len(self.indices_by_class))[: self.way]
        classes = (self.indices_by_class[index] for index in class_indices)
        support, queries = zip(*map(self._split_class, classes), strict=True)
        counts = torch.tensor([len(indices) for indices in support + queries])
        labels = torch.arange(self.way).repeat(2).repeat_interleave(counts)
        return EpisodeIndices(torch.cat(support + queries), labels, self.way * self.shot)

    def sample_episodes(self, count: int, seed: int) -> list[EpisodeIndices]:
        with fork_seeded_rng(seed):
            return [self.sample_episode() for _ in range(count)]

    def _split_class(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        indices = indices[torch.randperm(len(indices))]
        image_ids = self.image_ids[indices]
        is_unseen = (image_ids.unsqueeze(1) != image_ids[: self.shot]).all(1)
        return indices[: self.shot], indices[is_unseen][: self.query_count]


def iterate_logits(
    learner: Learner, embeddings: Tensor, episodes: Sequence[EpisodeIndices]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the logits and the labels of each episode's queries."""
    for indices, labels, support_count in episodes:
        support, queries = embeddings[indices].tensor_split([support_count])
        support_labels, query_labels = labels.to(embeddings.device).tensor_split([support_count])
        yield learner(support, support_labels, queries), query_labels


@torch.no_grad()
def compute_accuracies(
    learner: Learner, embeddings: Tensor, episodes: Sequence[EpisodeIndices]
) -> Tensor:
    pairs = iterate_logits(learner, embeddings, episodes)
    return torch.stack([(x.argmax(1) == labels).float().mean() for x, labels in pairs]).cpu()


def sample_evaluation_episodes(
    examples: Sequence[Example], way: int, shot: int, count: int, seed: int, source: Path
) -> list[EpisodeIndices]:
    """Return `count` seeded episodes. Classes with at most `shot` images are skipped."""
    for flag, value, minimum in (("way", way, 2), ("shot", shot, 1), ("episodes", count, 2)):
        if value < minimum:
            raise FoveateError(f"--{flag} {value}", "too few", f"Pass at least {minimum}")
    counts = Counter(name for name, _ in dict.fromkeys((x.class_name, x.path) for x in examples))
    small_classes = [f"{name} ({size})" for name, size in counts.items() if size <= shot]
    if (class_count := len(counts) - len(small_classes)) < way:
        cause = f"has {class_count} classes of more than {shot} images, not {way}"
        cause += f"; too small are {format_items(small_classes)}" if small_classes else ""
        raise FoveateError(source, cause, "Lower --way or --shot")
    if small_classes:
        classes_text = format_items(small_classes, 20)
        logger.warning(f"Skipping classes that --shot {shot} leaves no query: {classes_text}.")
    ids_by_path = {example.path: index for index, example in enumerate(examples)}
    image_ids = torch.tensor([ids_by_path[example.path] for example in examples])
    labels = encode_labels(examples, list_classes(examples))
    return EpisodeSampler(labels, way, shot, QUERY_COUNT, image_ids).sample_episodes(count, seed)


def compute_confidence_interval(values: Tensor) -> tuple[float, float]:
    """Return the mean, and the half-width of its 95% interval."""
    return float(values.mean()), 1.96 * float(values.std()) / math.sqrt(len(values))


@dataclass(frozen=True)
class EpisodeEvaluation(TabularResult):
    """The accuracies of E few-shot episodes.

    Attributes:
        step_accuracies: A tensor [E] before attention, and one after each attention step.
        other_accuracies: The accuracies [E] of the model passed as `against`.
        train_overlap_count: The number of evaluated images that duplicate training images.
    """

    way: int
    shot: int
    step_accuracies: Sequence[Tensor]
    other_accuracies: Tensor | None = None
    train_overlap_count: int | None = None

    def to_json(self) -> dict[str, Any]:
        accuracies, other_accuracies = self.step_accuracies[-1], self.other_accuracies
        record: dict[str, Any] = {"way": self.way, "shot": self.shot, "episodes": len(accuracies)}
        record |= _summarize_accuracies(accuracies)
        record["steps"] = [_summarize_accuracies(step) for step in self.step_accuracies]
        if other_accuracies is not None:
            record["against"] = _summarize_accuracies(other_accuracies)
            record["gain"] = _summarize_accuracies(accuracies - other_accuracies)
        return record | {"train_overlap_count": self.train_overlap_count}

    def tables(self) -> list[Table]:
        rows = {"this model": self.step_accuracies[-1]}
        for index, step in enumerate(self.step_accuracies[:-1]):
            rows[f"after step {index}" if index else "before attention"] = step
        if self.other_accuracies is not None:
            rows["the other model"] = self.other_accuracies
            rows["gain, paired"] = self.step_accuracies[-1] - self.other_accuracies
        title = f"{self.way}-way {self.shot}-shot, {len(self.step_accuracies[0])} episodes"
        cells: list[list[Any]] = [[k, *compute_confidence_interval(v)] for k, v in rows.items()]
        return [Table(title, ("", "accuracy", "± at 95%"), cells)]


def _summarize_accuracies(values: Tensor) -> dict[str, Any]:
    return dict(zip(("accuracy", "interval"), compute_confidence_interval(values), strict=True))
