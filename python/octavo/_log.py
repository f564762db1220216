"""Where the log goes when the program has not said."""

import logging

_log = logging.getLogger("octavo")


def show_log_by_default() -> None:
    """Start-up is reported on stderr, unless the program has set up logging of its own."""
    if _log.level == logging.NOTSET:
        _log.setLevel(logging.INFO)
    if not _log.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("octavo: %(message)s"))
        handler.addFilter(lambda _: not logging.getLogger().handlers)
        _log.addHandler(handler)
