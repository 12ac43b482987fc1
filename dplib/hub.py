"""Open Hugging Face models, whose libraries are an extra of the distribution.

No code or pickle that comes with a model is run.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dplib.errors import InputError

REMEDY = "install the extra dplib-pipeline[text]; in dplib's checkout: pip install '.[text]'"
_EXTRA = ("transformers", "peft", "sacrebleu", "rouge_score")


def import_transformers() -> Any:
    """The library, without its chatter."""
    if not find_spec("transformers"):
        raise InputError(f"a pretrained model needs transformers; {REMEDY}")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@contextmanager
def opening(name: str, remedy: str) -> Iterator[str]:
    """Give the folder or the hub's name to load from, and word any failure to load it."""
    folder = Path(name).expanduser()
    try:
        yield str(folder) if folder.is_dir() else name
    except Exception as error:  # no record is involved, so the library's own words may be shown
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"the model {name!r} cannot be loaded. {remedy} {type(error).__name__}: {cause}"
        ) from None


def load_network(auto_class: Any, source: str) -> tuple[Any, set[str]]:
    """The network in float32, and the names of the weights that its files lack."""
    network, loading = auto_class.from_pretrained(
        source,
        dtype="float32",
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    return network, set(loading["missing_keys"])


def missing_libraries() -> list[str]:
    """Those of the extra that are not installed."""
    return [name for name in _EXTRA if not find_spec(name)]


def require_libraries() -> Any:
    """transformers. Refuse now, and not after a training, if any of the extra is missing."""
    if missing := missing_libraries():
        raise InputError(f"text needs {', '.join(missing)}; {REMEDY}")
    return import_transformers()
