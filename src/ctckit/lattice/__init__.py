"""What the loss and the aligner share: their targets, and probabilities as a mantissa and an exponent."""
