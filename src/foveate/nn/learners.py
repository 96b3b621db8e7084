"""Few-shot classifiers, which predict the classes of queries from support embeddings."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad
from torch.nn import functional

_HEAD_KEY = ""  # No parameter of a module has this name.


class Learner(nn.Module, ABC):
    """A few-shot classifier. If `transductive`, a query's logits depend on the other queries."""

    transductive = False

    @abstractmethod
    def forward(self, support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        """Return logits [Q, C] for `queries` [Q, D], given `support` [S, D] and its `labels`."""

    def score_prototypes(self, prototypes: Tensor, queries: Tensor) -> Tensor:
        """Return logits [Q, C], given one support embedding for each class, [C, D]."""
        return self(prototypes, torch.arange(len(prototypes), device=queries.device), queries)


def compute_class_means(embeddings: Tensor, labels: Tensor) -> Tensor:
    """Return each class's mean embedding, [C, D], with zeros for a class without examples."""
    class_counts = labels.bincount().unsqueeze(1)
    class_sums = embeddings.new_zeros(len(class_counts), embeddings.shape[1])
    class_sums = class_sums.index_add(0, labels, embeddings)
    return class_sums / class_counts.clamp(min=1)


class ProtoNet(Learner):
    """logit = -|query - prototype|² / temperature (Snell et al., 2017, with temperature 1)."""

    def __init__(self, temperature: float = 1.0) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        return self.score_prototypes(compute_class_means(support, labels), queries)

    def score_prototypes(self, prototypes: Tensor, queries: Tensor) -> Tensor:
        return -_compute_squared_distances(queries, prototypes) / self.temperature


class CosineClassifier(Learner):
    """logit = scale * cos(query, prototype), with a learned scale."""

    def __init__(self, scale: float = 20.0) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(scale).log())

    def forward(self, support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        prototypes = compute_class_means(functional.normalize(support), labels)
        return self.score_prototypes(prototypes, queries)

    def score_prototypes(self, prototypes: Tensor, queries: Tensor) -> Tensor:
        scaled_queries = self.log_scale.exp() * functional.normalize(queries)
        return scaled_queries @ functional.normalize(prototypes).T


class LinearClassifier(Learner):
    """A linear layer over fixed classes. It ignores the support."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, classes)

    def forward(self, support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        return self.linear(queries)


class MAML(Learner):
    """Differentiable gradient descent on the support loss (Finn et al., 2017).

    Unlike in the paper, the inner loop does not adapt the backbone. It adapts `body`, which must
    have no running statistics, and a linear head. The head starts at zero, so it supports any
    number of classes.
    """

    def __init__(self, body: nn.Module, steps: int = 5, learning_rate: float = 0.01) -> None:
        super().__init__()
        self.body, self.steps, self.learning_rate = body, steps, learning_rate

    def forward(self, support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        def compute_support_loss(weights: dict[str, Tensor]) -> Tensor:
            return functional.cross_entropy(self._compute_logits(weights, support), labels)

        head_weight = support.new_zeros(int(labels.max()) + 1, self.body(support[:1]).shape[1])
        weights = {_HEAD_KEY: head_weight, **dict(self.body.named_parameters())}
        for _ in range(self.steps):
            gradients = grad(compute_support_loss)(weights)
            weights = {key: weights[key] - self.learning_rate * gradients[key] for key in weights}
        return self._compute_logits(weights, queries)

    def _compute_logits(self, weights: dict[str, Tensor], embeddings: Tensor) -> Tensor:
        body_weights = {key: tensor for key, tensor in weights.items() if key != _HEAD_KEY}
        return functional_call(self.body, body_weights, embeddings) @ weights[_HEAD_KEY].T


class LaplacianShot(Learner):
    """Nearest prototype, regularized so that neighboring queries agree (Ziko et al., 2020).

    Each iteration sets logits = -squared distances + laplacian_weight * sum of the neighbors'
    softmax(logits). Embeddings are first centered on the episode and normalized. Unlike in the
    paper, prototypes are not rectified, and `scale` multiplies the logits so that they can train a
    backbone.
    """

    transductive = True

    def __init__(
        self,
        laplacian_weight: float = 0.7,
        neighbor_count: int = 2,
        iterations: int = 20,
        scale: float = 10.0,
    ) -> None:
        super().__init__()
        self.laplacian_weight, self.neighbor_count = laplacian_weight, neighbor_count
        self.iterations, self.scale = iterations, scale

    def forward(self, support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        center = torch.cat([support, queries]).mean(0)
        support, queries = (functional.normalize(x - center) for x in (support, queries))
        prototypes = compute_class_means(support, labels)
        logits = unary_logits = -_compute_squared_distances(queries, prototypes)
        distances = _compute_squared_distances(queries, queries).detach().fill_diagonal_(torch.inf)
        neighbor_count = min(self.neighbor_count, len(queries) - 1)
        neighbor_indices = distances.topk(neighbor_count, largest=False).indices
        for _ in range(self.iterations):
            neighbor_probabilities = logits.detach().softmax(1)[neighbor_indices]
            logits = unary_logits + self.laplacian_weight * neighbor_probabilities.sum(1)
        return self.scale * logits


def _compute_squared_distances(x: Tensor, y: Tensor) -> Tensor:
    return x.square().sum(1, keepdim=True) - 2 * x @ y.T + y.square().sum(1)
