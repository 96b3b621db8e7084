"""Tensor operations without learned parameters: boxes, NMS, matching and feature map regions.

Boxes are x1, y1, x2, y2. Shapes use the letters that `foveate.nn` defines.
"""
