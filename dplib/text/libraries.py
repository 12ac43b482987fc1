"""The libraries for language models, which are an extra of the distribution."""

from importlib.util import find_spec

from dplib.errors import InputError

REMEDY = "install the extra dplib-pipeline[text]; in dplib's checkout: pip install '.[text]'"

_EXTRA = ("transformers", "peft", "sacrebleu", "rouge_score")


def missing_libraries() -> list[str]:
    """Those of the extra that are not installed."""
    return [name for name in _EXTRA if not find_spec(name)]


def require_libraries() -> None:
    """Refuse now, and not after a training, if one is missing. Quieten their chatter."""
    if missing := missing_libraries():
        raise InputError(f"text needs {', '.join(missing)}; {REMEDY}")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
