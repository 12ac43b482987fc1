"""Find the files of a pretrained forecaster. This imports neither torch nor Chronos."""

import os
from contextlib import suppress
from hashlib import file_digest, sha256
from importlib.util import find_spec
from pathlib import Path

from dplib.errors import InputError
from dplib.files import read_json
from dplib.hub import opening

DEFAULT = "amazon/chronos-bolt-tiny"
VARIABLE = "DPLIB_PRETRAINED_FORECASTER"  # another default, by name or folder; or `none`
EXTRA = "the extra dplib-pipeline[forecast]"
NAME_ONE = (
    f"Name a Chronos-Bolt or Chronos-2 model on the Hugging Face hub, like {DEFAULT}, or a folder "
    "with its config.json and model.safetensors. The hub is needed at first use."
)
BOLT, CHRONOS_2 = "ChronosBoltModelForForecasting", "Chronos2Model"

_FILES = ("config.json", "model.safetensors")
_HUB_SECONDS = 10


def is_installed() -> bool:
    """Whether the extra's libraries are there."""
    return all(map(find_spec, ("chronos", "transformers")))


def require_extra(other_remedy: str = "") -> None:
    """Refuse to go on without the extra."""
    if not is_installed():
        raise InputError(
            f"a pretrained forecaster needs chronos-forecasting; install {EXTRA}; in dplib's "
            f"checkout: pip install '.[forecast]'{other_remedy}"
        )


def default_name() -> str | None:
    """The model that is the baseline and that `dplib init` proposes, unless that is turned off."""
    name = os.environ.get(VARIABLE) or DEFAULT
    return None if name.lower() == "none" else name


def is_default_folder(name: str) -> bool:
    """Whether a name is that of a folder, and the default model is in that folder."""
    folder, default = (Path(each or "").expanduser() for each in (name, default_name()))
    return bool(default_name()) and folder.is_dir() and folder.resolve() == default.resolve()


def available_default() -> str | None:
    """The default model, if the extra is installed and the model's files can be had."""
    if (name := default_name()) and is_installed():
        with suppress(InputError):
            architecture(name, find_folder(name))
            return name
    return None


def find_folder(name: str, revision: str | None = None, remedy: str = NAME_ONE) -> Path:
    """The folder with a model's files. The hub is asked only for what its cache lacks."""
    with opening(name, remedy) as source:
        if not (folder := Path(source)).is_dir():
            folder = _from_hub(name, revision)
        for file in _FILES:
            (folder / file).stat()
        return folder


def _from_hub(name: str, revision: str | None) -> Path:
    from huggingface_hub import (
        get_hf_file_metadata,
        hf_hub_download,
        hf_hub_url,
        try_to_load_from_cache,
    )

    paths = [try_to_load_from_cache(name, file, revision=revision) for file in _FILES]
    if not all(isinstance(path, str) for path in paths):
        # A download would keep trying for half a minute on a machine that has no network.
        get_hf_file_metadata(hf_hub_url(name, _FILES[0], revision=revision), timeout=_HUB_SECONDS)
        paths = [hf_hub_download(name, file, revision=revision) for file in _FILES]
    return Path(str(paths[0])).parent


def architecture(name: str, folder: Path) -> str:
    """`BOLT` or `CHRONOS_2`. Any other model is refused."""
    with opening(name, NAME_ONE):
        found = (read_json(folder / _FILES[0]).get("architectures") or [None])[0]
    if found not in (BOLT, CHRONOS_2):
        raise InputError(
            f"{name!r} is not a Chronos-Bolt or Chronos-2 model; name one that is, like {DEFAULT}"
        )
    return str(found)


def digest_of(folder: Path) -> str:
    """One SHA-256 hash for a model's config and weights."""
    whole = sha256()
    for name in _FILES:
        with (folder / name).open("rb") as file:
            whole.update(file_digest(file, "sha256").digest())
    return whole.hexdigest()
