"""Times ctckit beside its peers, after checking its results: `python -m benchmarks OPERATION`."""

import os
from pathlib import Path

DATA = Path(os.environ.get("CTCKIT_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
