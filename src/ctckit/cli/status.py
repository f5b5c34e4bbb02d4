"""The command's exit statuses."""

BROKEN_PIPE = 1
USER_ERROR = 2
INTERRUPTED = 130
