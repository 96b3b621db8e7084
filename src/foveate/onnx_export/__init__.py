"""Writing a model as one ONNX file. A package named `export` would shadow `foveate.export`."""
