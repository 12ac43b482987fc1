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
        if isinstance(value, dict) and all(isinstance(each, dict) for each in value.values()):
            print(f"{name}:")
            for key, facts in value.items():
                print(f"  {key}:", ", ".join(f"{fact} {each}" for fact, each in facts.items()))
        else:
            print(f"{name}: {value:.10g}" if isinstance(value, float) else f"{name}: {value}")
