"""Pure functions of predictions and targets: metrics and score thresholds."""
