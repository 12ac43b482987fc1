"""The command that takes a workspace's ledger to a server."""

from pathlib import Path

from dplib.errors import InputError


def move_ledger() -> None:
    """Move this workspace's ledger to the PostgreSQL database in DPLIB_LEDGER."""
    from dplib.privacy import ledger_move
    from dplib.workspace.ledgers import last_ledger_file, named_ledger

    server = named_ledger()
    if isinstance(server.path, Path):
        raise InputError("first set DPLIB_LEDGER to the server's URL, postgresql://HOST/DATABASE")
    moved = ledger_move.move_ledger(last_ledger_file(), server.store)
    print(f"Charges moved to {server.path}: {moved}. Keep DPLIB_LEDGER set from now on.")
