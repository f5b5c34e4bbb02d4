"""Recurrent layers, in one or both directions, with lengths. `ctckit.nn.LSTM` and `GRU` are their public face.

`reference.py` has the definition, `cells/` each cell's arithmetic, and `cpu/` and `cuda/` the recurrence around it.
"""
