"""The outputs of `predict`: stdout, a resumable file and annotated images."""
