"""How commands print their figures."""

import json
from typing import Annotated, Any

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def show(figures: dict[str, Any], as_json: bool) -> None:
    """Print figures as JSON, or one to a line."""
    if as_json:
        print(json.dumps(figures, indent=2))
        return
    for name, value in figures.items():
        print(f"{name}: {value:.10g}" if isinstance(value, float) else f"{name}: {value}")
