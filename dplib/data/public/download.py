"""Download a public file with pooch, which retries and checks the hash."""

import sys
from pathlib import Path

from platformdirs import user_cache_path

from dplib.errors import InputError

_RETRIES = 3
# The London Datastore is reported to turn away the default agents of some libraries.
_HEADERS = {"User-Agent": "dplib-pipeline", "Accept-Encoding": "identity"}


def cache_folder() -> Path:
    """Where downloads outlive a workspace that could not be made."""
    return user_cache_path("dplib")


def download(url: str, sha256: str | None, target: Path, remedy: str) -> None:
    """Save a file, unless `target` already has it. `target` is never left half written.

    Args:
        url: Where the file is published.
        sha256: The file's hash, if it is known.
        target: Where to save the file.
        remedy: The sentence that tells the user what to do if the download fails.
    """
    import pooch
    import requests

    name = target.name
    store = pooch.Pooch(target.parent, "", {name: sha256}, {name: url}, retry_if_failed=_RETRIES)
    downloader = pooch.HTTPDownloader(sys.stderr.isatty(), chunk_size=2**16, headers=_HEADERS)
    try:
        store.fetch(name, downloader=downloader)
        return
    except requests.HTTPError as error:
        cause = f"HTTP {getattr(error.response, 'status_code', 'error')}"
    except requests.exceptions.ChunkedEncodingError:  # its name for any answer that is cut
        cause = "the connection was cut"
    except requests.RequestException as error:
        cause = type(error).__name__
    except ValueError:
        cause = "its checksum is not the known one"
    raise InputError(f"Could not download {url} ({cause}). {remedy}")
