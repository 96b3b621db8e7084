"""The two-stage detector: a neck, a proposer, the relation head and duplicate removal.

Boxes are in pixels of the network's input. Rows that vary in number are padded, with a mask.
"""
