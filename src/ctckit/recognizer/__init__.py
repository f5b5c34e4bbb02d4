"""Recognisers of text lines and speech, built from the operations: data, features, models, training and output.

Nothing is imported here, so that the processes that prepare data do not load torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
