"""What every task shares: settings, the training loop, checkpoints and model folders."""
