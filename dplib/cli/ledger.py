"""The command that takes a workspace's ledger to a server."""

from pathlib import Path

from dplib.errors import InputError


def move_ledger() -> None:
    """Move this workspace's ledger to the PostgreSQL database in DPLIB_LEDGER."""
    from dplib.workspace.ledgers import move_to, named_ledger

    server = named_ledger()
    if isinstance(server.path, Path):
        raise InputError("first set DPLIB_LEDGER to the server's URL, postgresql://HOST/DATABASE")
    moved = move_to(server)
    print(f"Charges moved to {server.path}: {moved}. Keep DPLIB_LEDGER set from now on.")
