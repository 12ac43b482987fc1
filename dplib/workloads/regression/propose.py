"""`dplib init` proposes a regression, with the defaults, for a label that has a range."""

from dplib.data.proposal.draft import Draft, Line


def suits(draft: Draft) -> bool:
    return draft.get("label") in (draft.get("numbers") or ())


def propose(draft: Draft) -> None:
    draft.experiment["workload"] = Line("regression", "the label is an amount")
