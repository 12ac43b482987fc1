"""The one exception that dplib raises for a mistake that its user can mend."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad settings, data or model. The message names the cause and the remedy.

    It reaches logs and trackers, so it never quotes a record's values or a unit's id.
    """


@contextmanager
def plain_errors() -> Iterator[None]:
    """End a command with one message where the fault is the input's, and never quote a record."""
    try:
        yield
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        if os.environ.get("DPLIB_DEBUG"):
            raise
        # Libraries put the offending values in their messages, and this output ends up in logs.
        traceback.print_tb(error.__traceback__)
        sys.exit(
            f"error: {type(error).__name__} was raised at the place above. Its text may quote "
            "private data; to see it, run again with DPLIB_DEBUG=1"
        )
