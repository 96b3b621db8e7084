"""The HTML report, built from evaluations and reviews."""
