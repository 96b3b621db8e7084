"""Images and labels that the caller holds in memory."""
