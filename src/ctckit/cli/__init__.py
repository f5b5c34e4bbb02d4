"""The `ctckit` command. Results go to standard output, and progress to standard error."""

import io
import os
import re
import sys
import warnings

from ctckit.cli.status import BROKEN_PIPE, INTERRUPTED, USER_ERROR
from ctckit.runtime.extras import MissingExtraError, needs_extra

# torch says that memory has run out with a RuntimeError, in one of these ways.
_OUT_OF_MEMORY = re.compile("out of memory|allocate memory|not enough mem")


def main() -> None:
    """Runs the command. An error that the user can mend becomes one line and an exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # recognised text must survive a pipe in any locale
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with needs_extra("cli", "This command"), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"ctckit: warning: {message}", file=sys.stderr)
            from ctckit.cli.commands import run

            status = run()
    except KeyboardInterrupt:
        status = INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        status = BROKEN_PIPE
    except (ValueError, OSError, MissingExtraError) as error:
        path = getattr(error, "filename", None)
        message = f"{path}: {error.strerror}" if isinstance(error, OSError) and path else str(error)
        print(f"ctckit: {' '.join(message.splitlines())}", file=sys.stderr)
        status = USER_ERROR
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        print("ctckit: out of memory; try a smaller --beam or --batch-size, or shorter inputs", file=sys.stderr)
        status = USER_ERROR
    sys.exit(status)
