from itertools import chain
from pathlib import Path

import pytest

from foveate.tasks.classify.examples import Example, list_classes
from foveate.tasks.classify.plan import create_plan
from foveate.tasks.classify.settings import ClassifySettings


@pytest.mark.parametrize(
    ("counts", "episodic"), [([60] * 100, True), ([500] * 100, False), ([3000, 40, 1], False)]
)
def test_class_sizes_select_the_mode_and_subsets_are_disjoint(counts, episodic):
    names = [f"class {label}" for label, count in enumerate(counts) for _ in range(count)]
    examples = [Example(Path(str(i)), None, name, str(i), str(i)) for i, name in enumerate(names)]
    plan = create_plan(examples, [], ClassifySettings())
    assert plan.episodic == plan.holds_out_classes == episodic
    assert sorted(chain(*plan.subsets)) == sorted(examples)
    class_counts = [len(list_classes(subset)) for subset in plan.subsets]
    assert (sum(class_counts) if episodic else class_counts[0]) == len(counts)
