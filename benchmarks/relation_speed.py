"""RelationModule at d = 1024 against its literal formulas, and against plain attention."""

import sys
from functools import partial
from pathlib import Path
from statistics import median

import torch
from harness import measure_seconds, print_header, print_row
from torch.profiler import ProfilerActivity, profile

from foveate.nn import RelationModule

sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))
from relation_reference import compute_reference_relation, create_random_boxes

REPEAT_COUNT = 5


def run_forward(function, features, boxes):
    with torch.no_grad():
        return function(features, boxes)


def run_forward_and_backward(function, features, boxes):
    function(features, boxes).square().sum().backward()


def measure_peak_megabytes(call):
    """Return the peak of torch's allocations during `call`."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item() / 1e6


def main():
    torch.manual_seed(0)
    module = RelationModule(1024)
    variants = (
        module,
        partial(compute_reference_relation, module),
        RelationModule(1024, geometry="none"),
    )
    print_header("N", "measure", "RelationModule", "literal", "plain attention", "speedup")
    for count in (300, 1000):
        inputs = torch.randn(count, 1024, requires_grad=True), create_random_boxes(count)
        for name, step in (("forward", run_forward), ("with backward", run_forward_and_backward)):
            calls = [partial(step, function, *inputs) for function in variants]
            rounds = [[1000 * measure_seconds(call) for call in calls] for _ in range(REPEAT_COUNT)]
            for unit, row in (
                ("ms", map(median, zip(*rounds, strict=True))),
                ("MB", map(measure_peak_megabytes, calls)),
            ):
                optimized, literal, plain = row
                cells = (f"{value:.0f}" for value in (optimized, literal, plain))
                print_row(count, f"{name}, {unit}", *cells, f"{literal / optimized:.1f}")
        difference = (
            (run_forward(variants[0], *inputs) - run_forward(variants[1], *inputs)).abs().max()
        )
        print_row(count, "largest difference", f"{difference:.0e}", "", "", "")


if __name__ == "__main__":
    main()
