"""The command's exit statuses."""

BROKEN_PIPE, USER_ERROR, INTERRUPTED = 1, 2, 130
