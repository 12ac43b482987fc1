"""`dplib init` proposes a regression, with the defaults, for a label that has a range."""

from dplib.data.proposal.draft import Draft, Line
from dplib.workloads.common.text.config import SENTENCE_ENCODER
from dplib.workloads.common.text.propose import propose_language_model


def suits(draft: Draft) -> bool:
    return draft.get("label") in (draft.get("numbers") or ())


def propose(draft: Draft) -> None:
    draft.experiment["workload"] = Line("regression", "the label is an amount")
    if draft.get("kind") == "text":
        propose_language_model(draft, {"pretrained": SENTENCE_ENCODER["pretrained"]}, True)
