"""The tasks, and the protocol through which everything else uses them."""
