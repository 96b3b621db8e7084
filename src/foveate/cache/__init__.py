"""The on-disk cache of features and ONNX graphs."""
