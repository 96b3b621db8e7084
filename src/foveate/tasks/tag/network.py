"""Building the tagger's network and its Predictor from the settings."""

from collections.abc import Callable, Sequence
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveate.engine.device import fork_seeded_rng
from foveate.engine.feature_extractor import FeatureExtractor, ImageInput, View
from foveate.engine.image_summary import ImageSummary, compute_threshold_uncertainties
from foveate.engine.predictor import Predictor
from foveate.models.backbone import Backbone
from foveate.models.glimpse import GlimpseNetwork
from foveate.models.tagger import FeatureCrop, TaggerHead, TaggerNetwork, TaggerOutput
from foveate.models.tagger_inference import TaggerInference, TaggerInputs
from foveate.nn import (
    EvidenceHead,
    EvidenceMap,
    EvidencePolicy,
    GaussianPolicy,
    GridPolicy,
    RandomPolicy,
    RecurrentAttention,
)
from foveate.nn.glimpse_policy import PolicyKind
from foveate.nn.patch_clusters import ImageClusters
from foveate.tasks.glimpses.extractor import WindowExtractor
from foveate.tasks.tag.settings import TagSettings, ViewSettings

_CENTER_AND_CORNERS = ((0.5, 0.5), (0, 0), (1, 0), (0, 1), (1, 1))
_MIN_BATCH_SIZE = 16  # A head is many small operations, whose overhead a batch amortizes.


def create_network(
    settings: TagSettings, extractor: FeatureExtractor, class_count: int
) -> TaggerNetwork:
    backbone, views = extractor.get_backbone(), settings.views
    with fork_seeded_rng(settings.training.seed):
        heads = [
            _create_head(settings, backbone.channels, class_count) for _ in extractor.resize_rules
        ]
    flips = (False,) if views.mirror == "none" else (False, True)
    positions = _CENTER_AND_CORNERS if views.crop < 1 else _CENTER_AND_CORNERS[:1]
    crops = [create_crop(views, *x) for x in product(range(len(heads)), flips, positions)]
    network = TaggerNetwork(heads, crops, settings.attention.output == "softmax")
    return network.to(backbone.device).eval()


def create_window_backbone(settings: TagSettings, device: torch.device) -> Backbone:
    """Return the frozen backbone for inputs of any size."""
    name, stride = settings.backbone.name, settings.backbone.stride or None
    with fork_seeded_rng(0):
        backbone = Backbone(name, stride=stride, cpu_bfloat16=False).to(device)
    backbone.set_precision(settings.backbone.precision)
    return backbone


def get_policy_kind(settings: TagSettings) -> PolicyKind:
    return "evidence" if settings.policy.kind == "gaussian" else settings.policy.kind


def create_crop(
    settings: ViewSettings, head_index: int, flip: bool, position: tuple[float, float]
) -> FeatureCrop:
    flips = flip and settings.mirror == "picture", flip and settings.mirror == "map"
    return FeatureCrop(head_index, settings.crop, position, *flips)


def get_view(extractor: FeatureExtractor, crop: FeatureCrop) -> View:
    return View(list(extractor.resize_rules)[crop.head_index], crop.flip_image)


def list_views(settings: TagSettings) -> list[View]:
    flips = (False, True) if settings.views.mirror == "picture" else (False,)
    return [View(*view) for view in product(dict.fromkeys(settings.backbone.sizes), flips)]


def create_predictor(
    extractor: FeatureExtractor, network: TaggerNetwork | GlimpseNetwork | TaggerInference
) -> Predictor[TaggerOutput]:
    inference = network if isinstance(network, TaggerInference) else TaggerInference(network)
    return _create_predictor(extractor, inference.network, inference)


def create_summary_predictor(
    extractor: FeatureExtractor, inference: TaggerInference, thresholds: Tensor, weights: Tensor
) -> Predictor[ImageSummary]:
    """Return a predictor that sums the tags' uncertainties about `thresholds`, with `weights`."""

    def summarize_images(inputs: TaggerInputs) -> ImageSummary:
        if callable(inputs):
            glance = inputs(None, None)
            scores = inference(lambda *x: glance if x[0] is None else inputs(*x)).scores
        else:
            glance, scores = inputs[0], inference(inputs).scores
        uncertainties = weights * compute_threshold_uncertainties(scores.cpu(), thresholds).float()
        embeddings = functional.normalize(glance.embedding)
        return ImageSummary(embeddings, uncertainties.sum(1), uncertainties.argmax(1))

    return _create_predictor(extractor, inference.network, summarize_images)


def create_cluster_predictor(
    extractor: FeatureExtractor, network: TaggerNetwork | GlimpseNetwork
) -> Predictor[ImageClusters]:
    return _create_predictor(extractor, network, TaggerInference(network).compute_clusters)


def _create_predictor[Output: tuple[Tensor, ...]](
    extractor: FeatureExtractor,
    network: TaggerNetwork | GlimpseNetwork,
    function: Callable[[TaggerInputs], Output],
) -> Predictor[Output]:
    """Return a predictor that calls `function` on the inputs of `network`."""
    if isinstance(network, GlimpseNetwork):
        assert isinstance(extractor, WindowExtractor)
        return extractor.create_predictor(lambda images: function(extractor.create_encoder(images)))

    def forward(images: Sequence[ImageInput]) -> Output:
        features = {view: extractor(images, view) for view in extractor.views}
        return function([features[get_view(extractor, crop)] for crop in network.crops])

    return Predictor(extractor.load_image, forward, max(extractor.batch_size, _MIN_BATCH_SIZE))


def _create_head(settings: TagSettings, channels: int, class_count: int) -> TaggerHead:
    attention, evidence = settings.attention, None
    if not attention.steps:
        return EvidenceHead(channels, class_count, attention.evidence_width, attention.dropout)
    if attention.evidence:
        evidence = EvidenceMap(channels, class_count, attention.evidence_width, attention.dropout)
    return RecurrentAttention(
        channels,
        class_count,
        policy=_create_policy(settings, class_count),
        evidence=evidence,
        steps=attention.steps,
        scales=attention.scales,
        ratios=attention.ratios,
        width=attention.width,
        bins=attention.bins,
        recurrent=attention.lstm,
        dropout=attention.dropout,
    )


def _create_policy(settings: TagSettings, class_count: int) -> nn.Module:
    match settings.policy.kind:
        case "evidence":
            return EvidencePolicy(settings.attention.width, class_count)
        case "gaussian":
            return GaussianPolicy(settings.attention.width, settings.policy.spread)
        case "random":
            return RandomPolicy()
        case "grid":
            return GridPolicy(settings.attention.steps)
