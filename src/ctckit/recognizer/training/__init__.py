"""Training and evaluating a recogniser, on one process or on several."""
