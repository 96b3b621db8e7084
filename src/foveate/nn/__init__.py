"""PyTorch modules and losses that implement the papers. They perform no I/O.

| dimension | meaning |
| --- | --- |
| B | images, or sets of candidates, in a batch |
| C, D | classes; feature channels |
| H, W | height and width of a feature map |
| N, M | patches (H * W) or boxes; the boxes of a second set |
| K | regions of a step, candidate windows, or selected candidates |
| T | attention steps, or IoU thresholds |
| S, Q | support examples; queries |

Points are x, y and boxes are x1, y1, x2, y2. On a feature map, coordinates are normalized to 0..1.
The relation modules accept boxes in any consistent unit.
"""

from foveate.nn.attention_policy import AttentionPolicy, Rollout
from foveate.nn.duplicate_removal import DuplicateRemoval
from foveate.nn.evidence import Evidence, EvidenceHead, EvidenceMap, PatchHead
from foveate.nn.glimpse_policy import EvidenceFusion, GlimpsePolicy, GlimpseState, StopPolicy
from foveate.nn.halves import ConvolutionalHalves, Halves, TransformerHalves
from foveate.nn.learners import (
    MAML,
    CosineClassifier,
    LaplacianShot,
    Learner,
    LinearClassifier,
    ProtoNet,
)
from foveate.nn.policies import (
    EvidencePolicy,
    GaussianPolicy,
    GridPolicy,
    Move,
    Outlook,
    RandomPolicy,
)
from foveate.nn.policy_gradient import reinforce_loss, returns_to_go
from foveate.nn.recurrent_attention import Episode, RecurrentAttention
from foveate.nn.reinforced_attention import Lesson, ReinforcedAttention
from foveate.nn.relation import RelationModule
from foveate.nn.reweighting import Reweighting
from foveate.nn.second_look import Glance, SecondLook
from foveate.nn.small_backbones import SMALL_BACKBONES
from foveate.nn.tag_losses import (
    sigmoid_loss,
    soft_recall_gains,
    softmax_loss,
    terminal_recall,
)
from foveate.ops.candidates import Candidates, Survivors
from foveate.ops.matching import Truth
from foveate.ops.nms import Rule

__all__ = [
    "MAML",
    "SMALL_BACKBONES",
    "AttentionPolicy",
    "Candidates",
    "ConvolutionalHalves",
    "CosineClassifier",
    "DuplicateRemoval",
    "Episode",
    "Evidence",
    "EvidenceFusion",
    "EvidenceHead",
    "EvidenceMap",
    "EvidencePolicy",
    "GaussianPolicy",
    "Glance",
    "GlimpsePolicy",
    "GlimpseState",
    "GridPolicy",
    "Halves",
    "LaplacianShot",
    "Learner",
    "Lesson",
    "LinearClassifier",
    "Move",
    "Outlook",
    "PatchHead",
    "ProtoNet",
    "RandomPolicy",
    "RecurrentAttention",
    "ReinforcedAttention",
    "RelationModule",
    "Reweighting",
    "Rollout",
    "Rule",
    "SecondLook",
    "StopPolicy",
    "Survivors",
    "TransformerHalves",
    "Truth",
    "reinforce_loss",
    "returns_to_go",
    "sigmoid_loss",
    "soft_recall_gains",
    "softmax_loss",
    "terminal_recall",
]
