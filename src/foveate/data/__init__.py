"""Reading, checking and splitting images and labels. No module in this package imports torch."""
