"""A learned replacement for any detector's NMS."""

from foveate.tasks.dedupe.demo import write_demo
from foveate.tasks.dedupe.export import DeduperExportWrapper
from foveate.tasks.dedupe.fit import fit_deduper
from foveate.tasks.dedupe.model import Deduper
from foveate.tasks.dedupe.settings import PRESETS, DedupeSettings
from foveate.tasks.protocol import Task

DEDUPE = Task(
    Deduper,
    DedupeSettings,
    PRESETS,
    fit_deduper,
    DeduperExportWrapper,
    write_demo,
    takes_candidates=True,
)
