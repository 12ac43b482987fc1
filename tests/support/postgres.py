"""A new database on the PostgreSQL server that .ci/run starts."""

import os
from contextlib import contextmanager
from urllib.parse import urlsplit
from uuid import uuid4

import pytest


@contextmanager
def new_database():
    """Its URL."""
    if not (server := os.environ.get("DPLIB_TEST_POSTGRES")):
        pytest.skip("set DPLIB_TEST_POSTGRES to the URL of a PostgreSQL server for tests")
    import psycopg

    name = f"test_{uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        # Defaults under which a careless ledger would overspend, or round.
        for setting in (
            "default_transaction_isolation = 'repeatable read'",
            "extra_float_digits = -9",
        ):
            connection.execute(f"ALTER DATABASE {name} SET {setting}")
    try:
        yield urlsplit(server)._replace(path=f"/{name}").geturl()
    finally:
        with psycopg.connect(server, autocommit=True) as connection:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")
