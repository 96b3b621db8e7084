"""Detection with object relations, and learned duplicate removal at the end."""

from foveate.tasks.detect.demo import write_demo
from foveate.tasks.detect.export import DetectorExportWrapper
from foveate.tasks.detect.fit import fit_detector
from foveate.tasks.detect.model import Detector
from foveate.tasks.detect.settings import PRESETS, DetectSettings
from foveate.tasks.protocol import Task

DETECT = Task(Detector, DetectSettings, PRESETS, fit_detector, DetectorExportWrapper, write_demo)
