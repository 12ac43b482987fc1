"""`python -m dplib` is the `dplib` command."""

from dplib.cli import main

main()
