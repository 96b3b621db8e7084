"""Drawing boxes, trajectories, heatmaps and text on an image."""
