"""Writes the committed results into the docs: `python -m benchmarks.report`.

A page asks for a table with the line `<!-- table: MODULE.FUNCTION -->`, and marks its end with `<!-- end -->`. That
function of this package returns the Markdown that goes between the two.
"""

import re
from pathlib import Path

from benchmarks.report import decoding, headline, losses, others, recurrent

ROOT = Path(__file__).parents[2]
PAGES = ROOT / "README.md", ROOT / "docs" / "benchmarks.md"
MODULES = {module.__name__.rpartition(".")[2]: module for module in (decoding, headline, losses, others, recurrent)}
_MARKED = re.compile(r"(?P<start><!-- table: (?P<module>\w+)\.(?P<function>\w+) -->\n).*?<!-- end -->", re.DOTALL)


def with_current_tables(text):
    """Returns a page's text with each marked table made anew."""

    def rewritten(match):
        make_table = getattr(MODULES[match["module"]], match["function"])
        return f"{match['start']}\n{make_table()}\n\n<!-- end -->"

    return _MARKED.sub(rewritten, text)
