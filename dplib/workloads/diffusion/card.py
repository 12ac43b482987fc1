"""What a forecaster's model card says of its quality. It reads the statement and nothing else."""

from dplib.privacy.statement import Statement

_PRETRAINED = "a pretrained forecaster that needs no training and costs no privacy"


def describe_quality(has_units: bool, statement: Statement) -> list[str]:
    """The published comparisons in words, and where to find those that are not published."""
    metrics, said = statement.metrics or {}, []
    start = "its start, which was an earlier release"
    if not statement.ancestors:
        start = "its start, which cost no privacy"
    for key, rival in (("beats_start", start), ("beats_pretrained", _PRETRAINED)):
        if share := metrics.get(key):
            verdict = "no clear difference"
            if abs(share.value - 0.5) > share.margin:
                verdict = "better for most" if share.value > 0.5 else "worse for most"
            said.append(
                f"Against {rival}: {verdict}. This model has the lower pinball loss for "
                f"{share.value:.0%} of the held-out units, give or take {share.margin:.0%}."
            )
    if "beats_start" not in metrics:
        said.append(
            f"How much the private training added to {start}, is not published, since that would "
            "cost more privacy. The data's holder has the figure in their report."
        )
    if "beats_pretrained" not in metrics:
        said.append(f"Whether this model beats {_PRETRAINED} is not published.")
    if has_units:
        said.append("The error of a sum of units, such as a feeder's load, is not published.")
    check = "`dplib evaluate FOLDER FILE` scores this model on readings of your own"
    sums = ", for single units and for their sum" if has_units else ""
    return [*said, f"{check}{sums}, beside the pretrained forecaster if that is installed."]
