"""Multi-label tagging by recurrent, reinforced attention."""

from foveate.tasks.protocol import Task
from foveate.tasks.tag.demo import write_demo
from foveate.tasks.tag.export import TaggerExportWrapper
from foveate.tasks.tag.fit import fit_tagger
from foveate.tasks.tag.model import Tagger
from foveate.tasks.tag.settings import PRESETS, TagSettings
from foveate.tasks.tag.teacher import TagLabelingRule

TAG = Task(
    Tagger,
    TagSettings,
    PRESETS,
    fit_tagger,
    TaggerExportWrapper,
    write_demo,
    create_labeling_rule=lambda settings: TagLabelingRule(settings.teacher),
)
