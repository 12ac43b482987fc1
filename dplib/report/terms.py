"""What a training's parts are called, which depends on whether it was federated."""

from typing import Any, NamedTuple

RULE_NAMES = {
    "fixed": "Fixed",
    "dp_lac": "DP-LAC",
    "dp_clac": "DP-CLAC",
    "quantile": "Quantile",
    "dynamic": "Dynamic",
    "automatic": "Automatic",
}


class Terms(NamedTuple):
    """Three nouns, each under its name in a central training."""

    step: str
    unit: str
    gradient: str


def terms_of(federated: object) -> Terms:
    """The nouns for a training with these federated settings, or with none."""
    return Terms("round", "client", "update") if federated else Terms("step", "unit", "gradient")


def rule_of(run: dict[str, Any]) -> str:
    """The threshold's rule. A training by an earlier dplib names none."""
    rule = run.get("method", {}).get("threshold_rule", "fixed")
    return (
        "automatic" if (rule, run["training"].get("clipping")) == ("fixed", "automatic") else rule
    )
