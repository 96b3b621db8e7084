"""The networks that the settings describe."""

from foveate.engine.device import fork_seeded_rng
from foveate.engine.feature_extractor import FeatureExtractor
from foveate.models.detector.necks import DilatedNeck, Neck, PixelFusionNeck, PyramidNeck
from foveate.models.detector.network import DetectorNetwork
from foveate.models.detector.proposers import AnchorProposer, PointProposer
from foveate.models.detector.scoring import QualityScoring, SoftmaxScoring
from foveate.models.detector.second_stage import SecondStage
from foveate.models.detector.windows import VIEW_FEATURE_COUNT, WindowNetwork
from foveate.nn.duplicate_removal import DEFAULT_RULE, DuplicateRemoval
from foveate.tasks.detect.settings import DetectSettings


def create_network(
    settings: DetectSettings, class_count: int, extractor: FeatureExtractor, pretrained: bool = True
) -> DetectorNetwork:
    """Return a new network. With `pretrained`, a ResNet neck loads its pretrained weights."""
    backbone, proposals = settings.backbone, settings.proposals
    with fork_seeded_rng(settings.training.seed):
        if backbone.neck == "detail":
            channels = extractor.get_backbone().channels
            neck: Neck = PixelFusionNeck(channels, settings.augmentation.feature_dropout)
        else:
            neck_type = DilatedNeck if backbone.neck == "c5" else PyramidNeck
            neck = neck_type(backbone.name, backbone.deformable, pretrained)
        options = proposals.nms_iou, proposals.points_per_object, proposals.box_loss_weight
        proposer = (
            PointProposer(neck, class_count, *options)
            if proposals.kind == "points"
            else AnchorProposer(neck, class_count, proposals.count)
        )
        second_stage = create_second_stage(settings, neck.region_feature_dim, class_count)
    return DetectorNetwork(neck, proposer, second_stage, proposals.count)


def create_window_network(
    settings: DetectSettings, class_count: int, extractor: FeatureExtractor
) -> WindowNetwork | None:
    """Return the untrained layers for glimpses, or None if the detector takes none."""
    if not (layout := settings.glimpses.get_layout()):
        return None
    backbone, removal = extractor.get_backbone(), None
    if settings.removal.uses_network:
        with fork_seeded_rng(settings.training.seed):
            removal = settings.removal.create_network(class_count, VIEW_FEATURE_COUNT, DEFAULT_RULE)
    network = WindowNetwork(layout, backbone.channels, settings.policy.kind, removal)
    return network.to(backbone.device).eval()


def get_removal_network(
    network: DetectorNetwork, window_network: WindowNetwork | None
) -> DuplicateRemoval | None:
    return (window_network or network.second_stage).removal


def create_second_stage(
    settings: DetectSettings, region_feature_dim: int, class_count: int
) -> SecondStage:
    head, removal = settings.head, None
    if settings.removal.uses_network and not settings.glimpses.get_layout():
        removal = settings.removal.create_network(class_count, head.width, DEFAULT_RULE)
    scoring = (
        SoftmaxScoring(head.positive_iou or 0.5, head.hard_examples)
        if head.scoring == "softmax"
        else QualityScoring(head.positive_iou or 0.45, head.box_jitter, head.box_loss_weight)
    )
    names = {"min_score", "width", "heads", "geometry", "geometry_width", "geometry_scale"}
    options = head.model_dump(include=names) | {"removal_loss_weight": settings.removal_loss_weight}
    return SecondStage(
        region_feature_dim, class_count, scoring, removal, relation_counts=head.relations, **options
    )
