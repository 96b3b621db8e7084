"""The paper's two claims and its ablations, with second stages trained on fixed proposals.

The first stage is that of the model that detect_sets.py left in the work directory. All runs see
the same proposals and region features, and differ only in their head and seed.
"""

import json
import os
from statistics import fmean

import torch
from harness import (
    create_argument_parser,
    format_interval,
    format_percent,
    print_header,
    print_row,
    read_splits,
)

import foveate
from foveate.data.checks.boxes import align_boxes_to_images
from foveate.data.splits import split_off_validation
from foveate.engine.checkpoint import CheckpointStore
from foveate.engine.device import fork_seeded_rng
from foveate.engine.feature_extractor import list_image_files
from foveate.engine.trainer import Trainer
from foveate.engine.training_data import select_readable_samples
from foveate.engine.training_loop import Objective, Stage
from foveate.metrics.detection import CocoPrecision, create_box_targets
from foveate.models.detector.losses import TargetBatch
from foveate.models.detector.necks import DetectorInput
from foveate.models.detector.proposers import Proposals
from foveate.models.detector.second_stage import Regions
from foveate.models.precision import autocast_bfloat16
from foveate.ops.boxes import compute_iou
from foveate.ops.candidates import pad_batch
from foveate.tasks.boxes.nms_tuning import tune_nms_rules
from foveate.tasks.boxes.postprocessing import suppress_duplicates
from foveate.tasks.detect.network import create_second_stage
from foveate.tasks.detect.objective import DetectObjective

HEADS = {
    "pairwise, 16 heads (default)": {},
    "plain head of equal size": {"head": {"relations": [0, 0], "width": 376}},
    "no geometry": {"head.geometry": "none"},
    "unary geometry": {"head.geometry": "unary"},
    "pairwise, 1 head": {"head.heads": 1},
}
# In training, this fraction of proposals loses its class features, so only context identifies it.
MASK_FRACTION = 0.25
RUNS = [(name, overrides, 0) for name, overrides in HEADS.items()]
RUNS += [(f"{name}, masked", overrides, MASK_FRACTION) for name, overrides, _ in RUNS[:2]]
FINE_FEATURE_COUNT = 32 * 7 * 7
SEEDS, CROPS_PER_IMAGE, EPOCHS = (0, 1, 2), 4, 1
CPU = torch.device("cpu")


class FixedProposalObjective(Objective):
    """`examples` are pairs of one image's `Regions` and its targets."""

    monitor = ""

    def __init__(self, settings, stage, examples, mask_fraction):
        super().__init__(settings, list(map(str, range(len(examples)))))
        self.stage, self.examples, self.mask_fraction = stage, examples, mask_fraction

    def forward(self, indices):
        regions, targets = zip(*(self.examples[index] for index in indices), strict=True)
        regions = collate_regions(regions)
        if self.mask_fraction:
            regions = mask_class_features(regions, self.mask_fraction)
        with autocast_bfloat16(CPU):
            losses = self.stage.compute_losses(regions, TargetBatch.collate_batch(targets, CPU))
        return sum(losses.values()), {}

    def compute_validation_metrics(self):
        return {}

    def get_learning_rates(self):
        return dict.fromkeys(self.stage.removal.parameters(), 5e-3)


def collate_regions(regions):
    rows = [[tensor[0] for tensor in (*x.proposals, x.features, x.key_mask)] for x in regions]
    *proposals, features, key_mask = map(pad_batch, zip(*rows, strict=True))
    return Regions(Proposals(*proposals), features.float(), key_mask)


def mask_class_features(regions, fraction):
    logits, features = regions.proposals.logits, regions.features.clone()
    is_masked = torch.rand(logits.shape[:2]) < fraction
    features[is_masked, FINE_FEATURE_COUNT:] = 0
    shuffled = logits.gather(-1, torch.rand_like(logits).argsort(-1))
    proposals = regions.proposals._replace(logits=shuffled.where(is_masked[..., None], logits))
    return regions._replace(proposals=proposals, features=features)


def compute_proposal_error_rate(examples):
    """Return the fraction of the proposed objects whose top proposal has another class."""
    errors = []
    for regions, targets in examples:
        boxes, logits = (tensor[regions.key_mask] for tensor in regions.proposals[:2])
        objects = targets.select_rows(targets.is_evaluated)
        is_proposed, top = (compute_iou(objects.boxes, boxes) >= 0.5).byte().max(1)
        errors += (logits[top].argmax(1) != objects.labels)[is_proposed > 0].tolist()
    return fmean(errors)


@torch.no_grad()
def extract_regions(model, inputs, targets, proposal_counts):
    regions, _ = model.network.run_first_stage(inputs, targets, proposal_counts)
    return regions._replace(features=regions.features.half())


def extract_crop_examples(model, dataset):
    objective = DetectObjective(model.settings, model.create_inference().generator, dataset)
    with fork_seeded_rng(0):
        batches = (objective.load_batch([i]) for i in range(len(dataset) * CROPS_PER_IMAGE))
        return [(extract_regions(model, *batch), batch[1].unpadded_targets[0]) for batch in batches]


def extract_image_examples(model, dataset):
    extractor, view, examples = model.extractor, model.extractor.views[0], []
    counts = torch.tensor([model.network.proposal_count])
    for sample, file in zip(dataset.samples, list_image_files(dataset), strict=True):
        [entry] = extractor.extract_features([extractor.load_image(file, [view])], view)
        inputs = DetectorInput(entry["pixels"][None], entry["feature_map"][None])
        scale = torch.tensor(entry["pixels"].shape[1::-1]) / torch.tensor(sample.size)
        targets = create_box_targets(sample, model.classes)
        targets = targets._replace(boxes=targets.boxes * scale.tile(2))
        examples.append((extract_regions(model, inputs, None, counts), targets))
    return examples


@torch.no_grad()
def predict_candidates(stage, examples):
    regions, targets = zip(*examples, strict=True)
    return [stage(collate_regions([x])).list_candidates()[0] for x in regions], targets


def train_head(model, overrides, mask_fraction, seed, crops, validation, test, directory):
    """Return the test AP of each postprocessing method. The rules are tuned on `validation`."""
    schedule, class_count = {"training": {"seed": seed, "epochs": EPOCHS}}, len(model.classes)
    settings = model.settings.with_overrides(overrides, schedule)
    with fork_seeded_rng(seed):
        stage = create_second_stage(settings, model.network.neck.region_feature_dim, class_count)
    trainer = Trainer(CPU, CheckpointStore(directory))
    trainer.checkpoints.delete_all()
    objective = FixedProposalObjective(settings, stage, crops, mask_fraction)
    trainer.run_stage(Stage("head", objective, settings.training, 1.0))
    rules, _ = tune_nms_rules(*predict_candidates(stage, validation), class_count)
    candidates, targets = predict_candidates(stage, test)
    metrics = {"parameters": sum(weights.numel() for weights in stage.head.parameters())}
    for name, postprocessor in (rules | {"network": stage.removal}).items():
        detections = suppress_duplicates(postprocessor, candidates)
        precision = CocoPrecision.from_detections(detections, targets, class_count)
        metrics[name] = precision.compute_ap_metrics()["AP"]
    return metrics


def format_gain(runs, method, baseline_runs, baseline_method):
    pairs = zip(runs, baseline_runs, strict=True)
    return format_interval(
        [run[method] - baseline[baseline_method] for run, baseline in pairs], "+"
    )


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--splits", nargs=2, default=["train", "valid"], help="train and evaluate")
    arguments = parser.parse_args()
    name = f"{arguments.data.name}-default"
    os.environ["FOVEATE_CACHE"] = str(arguments.work / f"{name}-cache")
    model = foveate.load(arguments.work / name, device="cpu")
    splits = map(align_boxes_to_images, read_splits(arguments.data, *arguments.splits))
    training, test = map(select_readable_samples, splits)
    training, validation = split_off_validation(training, 0.12, 0)
    crops = extract_crop_examples(model, training)
    validation, test = (extract_image_examples(model, split) for split in (validation, test))

    print_header("misclassified top proposals in training crops", "in test images")
    print_row(*(format_percent(compute_proposal_error_rate(x), 1) for x in (crops, test)))

    results, directory = {}, arguments.work / "head"
    print_header("head", "parameters", "AP with tuned Soft-NMS", "against the default")
    for index, (head, *options) in enumerate(RUNS):
        for seed in SEEDS:
            record = arguments.work / f"{name}-second-stage-{index}-{seed}.json"
            if not record.exists():
                metrics = train_head(model, *options, seed, crops, validation, test, directory)
                record.write_text(json.dumps(metrics))
            results.setdefault(head, []).append(json.loads(record.read_text()))
        runs, default = results[head], next(iter(results.values()))
        precision = format_interval([run["soft-nms"] for run in runs])
        gain = format_gain(runs, "soft-nms", default, "soft-nms")
        print_row(head, runs[0]["parameters"], precision, gain)

    print_header("head", "AP with learned removal", "against NMS", "Soft-NMS", "box voting")
    for head, runs in list(results.items())[:2]:
        gains = (format_gain(runs, "network", runs, x) for x in ("nms", "soft-nms", "voting"))
        print_row(head, format_interval([run["network"] for run in runs]), *gains)


if __name__ == "__main__":
    main()
