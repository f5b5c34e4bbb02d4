"""Times ctckit beside its peers, after checking its results: `python -m benchmarks OPERATION`."""
