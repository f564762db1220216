"""Room for a socket for each request."""

import contextlib
import resource


def allow_many_sockets() -> None:
    """Shells often start a process with a limit of 1,024 open files, which it may raise itself."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # Some systems refuse "unlimited".
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
