"""What `dplib init` proposes for any experiment on texts."""

from typing import Any

from dplib import hub
from dplib.data.proposal.draft import Draft, Line

_OFFLINE = "downloaded at first use; `pretrained: none` needs no network, and learns far less"


def propose_language_model(draft: Draft, model: dict[str, Any], is_encoder: bool = False) -> None:
    """Propose these settings for `model`, and warn if its libraries are not installed.

    A model that `is_encoder` can only be a frozen, pretrained one.
    """
    reason = "frozen, and downloaded at first use" if is_encoder else _OFFLINE
    draft.experiment["model"] = Line(model, reason)
    if (
        draft.get("unit") and not is_encoder and model.get("lora") != "none"
    ):  # a head alone can afford more
        draft.experiment["records_per_unit"] = Line(2, "of each sampled unit, in a step")
    if hub.missing_libraries():
        draft.warnings.append(f"Before `dvc repro`, {hub.REMEDY}")
