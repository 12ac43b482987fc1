"""The model card, README.md in a release. It is made from the statement and the config alone."""

import re
from typing import Any

from dplib.privacy.statement import Statement
from dplib.report.words import explain, number


def model_card(statement: Statement, config: dict[str, Any]) -> str:
    """The card, as Markdown."""
    blocks = ["# A model trained under differential privacy", claim_line(statement)]
    if pretrained := (config.get("model") or {}).get("pretrained"):
        blocks.append(f"It was tuned from {_code(pretrained)}, whose licence still applies.")
    for heading, paragraphs in explain(statement, _code).items():
        blocks += [f"## {heading}", "\n".join(f"- {paragraph}" for paragraph in paragraphs)]
    if statement.metrics:
        rows = [
            f"| {name} | {number(mean.value)} | {number(mean.margin)} | {mean.cap:g} |"
            for name, mean in statement.metrics.items()
        ]
        blocks += [
            "## Quality",
            f"{_measured(config)}: the mean of each unit's figure, cut off at the cap, with noise. "
            "The noise is within about the margin 19 times in 20.",
            "\n".join(["| Metric | Value | Margin | Cap |", "|---|---|---|---|", *rows]),
        ]
    blocks += [
        "## Check it, and use it",
        "\n".join(f"    {line}".rstrip() for line in _usage(config)),
    ]
    return "\n\n".join(blocks) + "\n"


def claim_line(statement: Statement) -> str:
    """The card's first sentence. `verify` looks for it, so it is part of the release format."""
    guarantee = f"epsilon {statement.epsilon:g} and delta {statement.delta:g}"
    return f"Its guarantee is {guarantee}, for one {_code(statement.unit)}."


def _measured(config: dict[str, Any]) -> str:
    if "shape" in config:
        return "Forecasts of held-out units, in the data's own units"
    return "The texts of held-out units, in nats for each token"


def _usage(config: dict[str, Any]) -> list[str]:
    verify = "dplib verify FOLDER    # checks each hash, and recomputes epsilon"
    if config.get("workload") == "generation":
        return [
            verify,
            "dplib generate FOLDER FILE -o OUT.csv",
            "",
            "# In Python, without dplib. A record's input columns go in the prompt, a line each.",
            'model = transformers.AutoModelForCausalLM.from_pretrained("FOLDER")',
            'tokenizer = transformers.AutoTokenizer.from_pretrained("FOLDER")',
            f'prompt = {config["model"]["prompt"]!r}.replace("{{input}}", text)',
        ]
    if "shape" not in config:
        return [verify, 'model, statement = dplib.load("FOLDER", model)    # in Python']
    own = "" if config["workload"] == "diffusion" else f" --workload {config['workload']}"
    return [
        verify,
        *(f"dplib {verb} FOLDER FILE -o OUT.csv{own}" for verb in ("forecast", "impute")),
    ]


def _code(text: str) -> str:
    """A code span on one line, so that a column's name stays text and never becomes markup."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"
