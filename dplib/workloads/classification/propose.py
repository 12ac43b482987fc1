"""The experiment that `dplib init` proposes for records whose label has classes."""

from dplib.data.proposal.draft import Draft, Line
from dplib.workloads.common.text.propose import propose_language_model

_LARGEST_SCATTERED = 64 * 64  # pixels; the features are five times as many


def suits(draft: Draft) -> bool:
    return bool(draft.get("classes"))


def propose(draft: Draft) -> None:
    """A table needs no settings beyond the defaults."""
    if draft.get("kind") == "text":
        propose_language_model(draft, {"pretrained": "distilbert/distilbert-base-uncased"})
    elif draft.get("kind") == "images":
        height, width, *colours = draft.get("shape")
        if colours != [3] and height * width <= _LARGEST_SCATTERED:
            model = Line({"name": "scattering"}, "few weights, and no outside data")
        else:
            pretrained = {"name": "pretrained", "backbone": "facebook/dinov2-small"}
            model = Line(pretrained, "frozen, and downloaded at first use")
        draft.experiment["model"] = model
        draft.experiment["evaluation"] = Line({"robustness": {"records": 0}}, "attacks are slow")
