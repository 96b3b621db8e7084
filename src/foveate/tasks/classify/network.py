"""Building the classifier's network from its settings."""

from torch import nn

from foveate.engine.device import fork_seeded_rng
from foveate.errors import FoveateError
from foveate.models.backbone import Backbone
from foveate.models.classifier import ClassifierNetwork
from foveate.models.glimpse import GlimpseNetwork
from foveate.models.glimpse_attention import GlimpseAttention
from foveate.models.split_backbone import SplitBackbone
from foveate.nn import AttentionPolicy, ReinforcedAttention, Reweighting, SecondLook, learners
from foveate.tasks.classify.settings import ClassifySettings


def create_network(
    settings: ClassifySettings, class_count: int, pretrained: bool = True
) -> ClassifierNetwork:
    name, tune = settings.backbone.name, settings.backbone.tune
    with fork_seeded_rng(settings.training.seed):
        backbone = Backbone(name, tune=tune, pretrained=pretrained)
        split_backbone = SplitBackbone(backbone, split_early=settings.attention.acts == "reweight")
        if split_backbone.can_quantize:
            backbone.set_precision(settings.backbone.precision)
        embedding_size, policy = _create_policy(split_backbone, settings)
        attention = ReinforcedAttention(split_backbone, policy, settings.attention.steps)
        learner = _create_learner(settings, embedding_size, class_count)
    return ClassifierNetwork(attention, learner, embedding_size).eval()


def create_glimpse_classifier(
    settings: ClassifySettings, backbone: SplitBackbone, network: GlimpseNetwork
) -> ClassifierNetwork:
    """Return a classifier whose attention is `network`, with an untrained metric."""
    attention = ReinforcedAttention(backbone, GlimpseAttention(network), network.layout.max_count)
    embedding_size = network.policy.saliency_head.in_features
    with fork_seeded_rng(settings.training.seed):
        learner = _create_learner(settings, embedding_size, network.class_count)
    return ClassifierNetwork(attention, learner, embedding_size).to(backbone.backbone.device).eval()


def _create_policy(
    split_backbone: SplitBackbone, settings: ClassifySettings
) -> tuple[int, AttentionPolicy]:
    """Return the embedding size and the attention policy."""
    attention, [size] = settings.attention, settings.backbone.sizes
    if attention.acts == "reweight":
        embedding_size, grid_size = split_backbone.infer_shapes(size)
        return embedding_size, Reweighting(embedding_size, grid_size, attention.spread)
    glance_size = split_backbone.round_to_patches(attention.glance_size)
    embedding_size, grid_size = split_backbone.infer_shapes(glance_size)
    if split_backbone.infer_shapes(size)[0] != embedding_size:
        cause = "has an embedding size that depends on the image size, so it cannot take a glance"
        remedy = "Set attention.acts=reweight, as --preset paper does"
        raise FoveateError(settings.backbone.name, cause, remedy)
    glance_weight = 0.0 if attention.glance_share == "auto" else attention.glance_share
    windows = attention.reaches, attention.fixed_window
    policy = SecondLook(
        embedding_size, grid_size, glance_size, size, *windows, glance_weight, settings.policy.kind
    )
    policy.glance_share.requires_grad_(attention.glance_share == "auto")
    return embedding_size, policy


def _create_learner(
    settings: ClassifySettings, embedding_size: int, class_count: int
) -> learners.Learner:
    match settings.learner:
        case "cosine":
            return learners.CosineClassifier()
        case "protonet":
            return learners.ProtoNet(settings.temperature)
        case "maml":
            maml = settings.maml
            rate = maml.tuned_learning_rate if settings.backbone.tune else maml.learning_rate
            body = nn.Sequential(nn.Linear(embedding_size, maml.width), nn.ReLU())
            return learners.MAML(body, learning_rate=rate)
        case "laplacian":
            return learners.LaplacianShot()
        case "linear":
            return learners.LinearClassifier(embedding_size, class_count)
