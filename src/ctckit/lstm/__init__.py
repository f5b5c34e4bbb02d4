"""One LSTM layer, in one or both directions, with peepholes and lengths. `ctckit.nn.LSTM` is its public face.

`reference.py` has the definition. Nothing here is imported until a layer runs.
"""
