"""What the workers of one scheduler have in common."""

from __future__ import annotations

import tempfile
from typing import IO
import weakref


def shared_file(owner: object) -> IO[bytes] | None:
    """A nameless file that lasts as long as `owner`, if one can be made.

    Make it before the workers fork. The kernel frees the locks that a worker
    had on it when that worker dies.
    """
    try:
        file = tempfile.TemporaryFile()
    except OSError:
        return None
    weakref.finalize(owner, file.close)
    return file
