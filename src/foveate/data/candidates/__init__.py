"""A detector's candidate boxes before NMS: reading them, and joining them to a data set."""
