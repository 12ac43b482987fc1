"""The one exception that dplib raises for a mistake that its user can mend."""

import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

Remedies = Mapping[str, Sequence[str]]

OUT_OF_MEMORY = (
    "the GPU's memory ran out; lower `{key}`, use a smaller model or shorter inputs, or stop other "
    "programs on that GPU"
)


class InputError(ValueError):
    """Bad settings, data or model. The message names the cause and the remedy.

    It reaches logs and trackers, so it never quotes a record's values or a unit's id.

    `remedies` lists the keys of a data set that would mend the error, each with its possible
    values as params.yaml spells them, like `{"decimal": ["point", "comma"]}`. `dplib init` asks
    about them, and the commands that apply a release offer them as `--set` options.
    """

    def __init__(self, message: str, remedies: Remedies | None = None) -> None:
        super().__init__(message)
        self.remedies: Remedies = remedies or {}


@contextmanager
def memory_errors() -> Iterator[None]:
    """Turn a GPU's lack of memory into a refusal, since trying again would not mend it."""
    try:
        yield
    except RuntimeError as error:
        torch = sys.modules.get("torch")  # many commands never import it
        if not (torch and isinstance(error, torch.OutOfMemoryError)):
            raise
        raise InputError(OUT_OF_MEMORY.format(key="runtime.microbatch_size")) from error


@contextmanager
def plain_errors() -> Iterator[None]:
    """End a command with one message where the fault is the input's, and never quote a record."""
    try:
        with memory_errors():
            yield
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        sys.exit(f"error: {describe_crash(error)}")


def describe_crash(error: Exception) -> str:
    """Print where an unexpected error was raised, and describe it without its own text."""
    if os.environ.get("DPLIB_DEBUG"):
        raise error
    # Libraries put the offending values in their messages, and this output ends up in logs.
    traceback.print_tb(error.__traceback__)
    return (
        f"{type(error).__name__} was raised at the place above. Its text may quote "
        "private data; to see it, run again with DPLIB_DEBUG=1"
    )
