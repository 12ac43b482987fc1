"""Who a training protects and how well, from the facts of run.json: before it, or after."""

from typing import Any

from dplib.privacy.accounting import strength
from dplib.privacy.statement import span_unit
from dplib.report.descriptions import best_guess


def unit_of(run: dict[str, Any]) -> str:
    """The unit that its statement names, or would name if it had one."""
    if _has_simulated_clients(run):
        return "client"
    if tiles := run["config"].get("tiles"):
        return span_unit(tiles["span_hours"])
    return run["config"]["data"]["unit"] or ("window" if "shape" in run["config"] else "record")


def who_is_protected(run: dict[str, Any]) -> tuple[str, str | None]:
    """Who, and what a reader might wrongly assume of that."""
    if not run["mechanism"]:
        return "nobody", None
    who = f"each {unit_of(run)}"
    if run.get("paired"):
        return who, "in theory only: its noise is no secret"
    if _has_simulated_clients(run):
        return who, "simulated ones"
    if "tiles" in run["config"]:
        return who, "against replacing its readings; not a person, nor a habit"
    if run["config"]["data"]["unit"]:
        return who, None
    return who, "not a person, nor a reading" if "shape" in run["config"] else "not a whole person"


def meaning(epsilon: float, delta: float) -> str:
    """What an epsilon is worth, in a few words."""
    if (guess := best_guess(epsilon, delta)) < 100:
        return f"{strength(epsilon)}: a guess is at most {guess:g}% right"
    return strength(epsilon) + (": a guess may be almost sure" if epsilon <= 100 else "")


def _has_simulated_clients(run: dict[str, Any]) -> bool:
    return bool((run.get("federated") or {}).get("clients"))
