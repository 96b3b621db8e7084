"""The default tagger on VOC 2007, trainval to test: accuracy against its baselines."""

from harness import (
    create_argument_parser,
    format_percent,
    print_header,
    print_row,
    read_splits,
    train_tagger,
)
from tag_baselines import (
    compute_csra_scores,
    compute_pooled_features,
    create_extractor,
    fit_linear_probe,
    get_targets,
)

from foveate.metrics.tagging import compute_mean_ap


def main():
    arguments = create_argument_parser(__doc__).parse_args()
    training, test = read_splits(arguments.data, "trainval", "test")
    evaluation = train_tagger(training, arguments.work / "default-0").evaluate(test)
    metrics = evaluation.headline() | evaluation.at_thresholds
    print_header(*metrics)
    print_row(*map(format_percent, metrics.values()))

    extractor = create_extractor()
    probe, _ = fit_linear_probe(compute_pooled_features(extractor, training), get_targets(training))
    baseline_scores = {"linear probe": probe(compute_pooled_features(extractor, test))}
    baseline_scores |= compute_csra_scores(extractor, training, test)
    print_header("head on the same features", "mAP")
    for name, scores in baseline_scores.items():
        print_row(name, format_percent(compute_mean_ap(scores, get_targets(test))))


if __name__ == "__main__":
    main()
