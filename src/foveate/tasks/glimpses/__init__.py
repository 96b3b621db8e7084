"""Glimpses at the original pixels of large images, which `tag` and `classify` share."""
