"""Few-shot and plain classification with reinforced attention."""

from foveate.tasks.classify.demo import write_demo
from foveate.tasks.classify.export import ClassifierExportWrapper
from foveate.tasks.classify.fit import fit_classifier
from foveate.tasks.classify.model import Classifier
from foveate.tasks.classify.settings import PRESETS, ClassifySettings
from foveate.tasks.classify.teacher import ClassifyLabelingRule
from foveate.tasks.protocol import Task

CLASSIFY = Task(
    Classifier,
    ClassifySettings,
    PRESETS,
    fit_classifier,
    ClassifierExportWrapper,
    write_demo,
    supports_target_precision=False,
    create_labeling_rule=lambda settings: ClassifyLabelingRule(settings.teacher),
)
