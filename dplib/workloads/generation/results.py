"""The metrics of written texts, and the types of their scores."""

from pydantic import BaseModel

from dplib.results.evaluation import Scores
from dplib.results.metrics import Metric, Metrics, group_metrics

NLL = Metric("nll", "NLL", unit="nats a token")
_MAIN = (
    NLL,
    Metric("bleu", "BLEU", higher_is_better=True),
    Metric("rouge_l", "ROUGE-L", higher_is_better=True),
)
METRICS = Metrics(
    main=_MAIN,
    others=(
        *(each.variant(f"untuned_{each.key}", f"Untuned {each.label}") for each in _MAIN),
        *group_metrics(NLL),
    ),
)


class Example(BaseModel):
    """What the model wrote for a public or made-up input."""

    input: str
    model: str
    untuned: str
    reference: str | None


class HeldOut(BaseModel):
    """The size of the held-out split."""

    records: int
    inputs: int  # distinct ones


class GenerationScores(Scores):
    """A tuned language model beside the same model untuned."""

    inputs: int  # how many were answered
    held_out: HeldOut
    beams: int
    truncation: dict[str, dict[str, int]]  # by split: its records, and its cut inputs and targets
    examples: list[Example]
