"""The drop in a label's score when its region, or a random one of equal size, is blanked."""

import random

import numpy as np
from harness import create_argument_parser, print_header, print_row, read_splits

import foveate

IMAGE_COUNT, CANDIDATE_COUNT, FILL_COLOR = 250, 20, (124, 116, 104)


def sample_control_regions(box, image, generator):
    """Return a random region, and the one of `CANDIDATE_COUNT` that overlaps `box` least."""
    size = box[2:] - box[:2]
    max_start = np.array(image.size) - size
    starts = [
        np.array([generator.randint(0, limit) for limit in max_start])
        for _ in range(CANDIDATE_COUNT)
    ]
    least_overlapping = min(starts, key=lambda start: (size - abs(start - box[:2])).clip(0).prod())
    return [np.append(start, start + size) for start in (starts[0], least_overlapping)]


def main():
    parser = create_argument_parser(__doc__)
    parser.add_argument("--model", default="everyday")
    arguments = parser.parse_args()
    model, generator, score_drops = foveate.load(arguments.model), random.Random(0), []
    _, test = read_splits(arguments.data, "trainval", "test")
    for result in model.predict(generator.sample(test.paths, IMAGE_COUNT)):
        image = result.load_image().image
        for label in result.labels:
            box = np.round(label.box).astype(int)
            score_drops.append([])
            for region in (box, *sample_control_regions(box, image, generator)):
                (blanked := image.copy()).paste(FILL_COLOR, tuple(region.tolist()))
                score_drops[-1].append(label.score - model.predict(blanked).scores[label.name])
    print_header(
        f"blanked, for {len(score_drops)} labels", "mean score drop", "evidence drop / this drop"
    )
    names = "the evidence region", "a random one, which may overlap it", "the least overlapping one"
    for name, mean in zip(names, means := np.mean(score_drops, 0), strict=True):
        print_row(name, f"{mean:.3f}", f"{means[0] / mean:.1f}")


if __name__ == "__main__":
    main()
