"""The password of the servers that are started in a folder. It lasts until its file is deleted."""

import secrets
from pathlib import Path

from filelock import FileLock

from dplib.errors import InputError
from dplib.workspace.paths import home

USER = "dplib"  # MLflow's client sends no password without one


def password_file() -> Path:
    """It holds the password and nothing else."""
    return home() / ".dplib" / "password"


def password() -> str:
    """The one in the file, which is generated the first time."""
    file = password_file()
    file.parent.mkdir(mode=0o700, exist_ok=True)
    with FileLock(file.with_suffix(".lock"), mode=0o600):  # two servers may start at once
        file.touch(mode=0o600)
        file.chmod(0o600)  # one of the user's own choice may have been written with any mode
        if not (secret := file.read_bytes().strip()):
            file.write_bytes((secret := secrets.token_hex(16).encode()) + b"\n")
    if not (secret.isascii() and secret.decode().isprintable()):  # Prefect compares only ASCII
        raise InputError(f"{file} should hold one line of ASCII; delete it to get a new password")
    return secret.decode()
