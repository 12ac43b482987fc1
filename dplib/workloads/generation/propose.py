"""The experiment that `dplib init` proposes for texts to write."""

from dplib.data.proposal.draft import Draft
from dplib.workloads.common.text.propose import propose_language_model


def suits(draft: Draft) -> bool:
    return bool(draft.get("target"))


def propose(draft: Draft) -> None:
    model = {"pretrained": "distilbert/distilgpt2", "lora": {"last_layers": 3}}
    propose_language_model(draft, model)
