"""The experiment that `dplib init` proposes for records whose label has classes."""

from dplib import hub
from dplib.data.proposal.draft import Draft, Line
from dplib.workloads.classification.config import BACKBONE
from dplib.workloads.common.text.config import SENTENCE_ENCODER
from dplib.workloads.common.text.propose import propose_language_model

_LARGEST_SCATTERED = 64 * 64  # pixels; the features are five times as many


def suits(draft: Draft) -> bool:
    return bool(draft.get("classes"))


def propose(draft: Draft) -> None:
    """A table needs no settings beyond the defaults."""
    if draft.get("kind") == "text":
        propose_language_model(draft, SENTENCE_ENCODER)
    elif draft.get("kind") == "images":
        _propose_image_model(draft)


def _propose_image_model(draft: Draft) -> None:
    height, width, *colours = draft.get("shape")
    if colours != [3] and height * width <= _LARGEST_SCATTERED:
        draft.experiment["model"] = Line({"name": "scattering"}, "few weights, and no outside data")
        draft.experiment["evaluation"] = Line({"robustness": {"records": 0}}, "attacks are slow")
        return
    reason = "frozen, and downloaded at first use; `dplib plan` gives the time"
    draft.experiment["model"] = Line({"name": "pretrained", "backbone": BACKBONE}, reason)
    if "transformers" in hub.missing_libraries():
        draft.warnings.append(f"Before `dvc repro`, {hub.REMEDY}")
