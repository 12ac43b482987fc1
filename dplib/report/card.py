"""The model card, README.md in a release. It is made from the statement and the config alone."""

import re
from typing import Any

from dplib.data.images.config import ImageFormat
from dplib.privacy.statement import Statement
from dplib.report.descriptions import explain, number
from dplib.workloads.classification.text.config import MASK, split_prompt


def model_card(statement: Statement, config: dict[str, Any]) -> str:
    """The card, as Markdown."""
    blocks = ["# A model trained under differential privacy", claim_line(statement)]
    model = config.get("model") or {}
    if pretrained := model.get("pretrained") or model.get("backbone"):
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
    if statement.span_hours:
        return f"Its guarantee is {guarantee}, for replacing the readings of any {statement.unit}."
    return f"Its guarantee is {guarantee}, for one {_code(statement.unit)}."


def _measured(config: dict[str, Any]) -> str:
    if "shape" in config:
        return "Forecasts of held-out units, in the data's own units"
    if config.get("workload") == "classification":
        return "The labels of held-out units, with the NLL in nats for each record"
    if config.get("workload") == "synthesis":
        return "The weeks of held-out units, as the squared error of the denoiser"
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
    if config.get("workload") == "synthesis":
        return [verify, "dplib synthesize FOLDER --units 1000 --weeks 4 -o OUT.csv"]
    if "kind" in config:
        predict = [] if config["kind"] == "two_patch" else ["dplib predict FOLDER FILE -o OUT.csv"]
        return [verify, *predict, "", *_reading_arrays(config["kind"], config["data"])]
    if config.get("workload") == "classification":
        return [verify, "dplib predict FOLDER FILE -o OUT.csv", "", *_classifying(config)]
    if "shape" not in config:
        return [verify, 'model, statement = dplib.load("FOLDER", model)    # in Python']
    own = "" if config["workload"] == "diffusion" else f" --workload {config['workload']}"
    return [
        verify,
        *(f"dplib {verb} FOLDER FILE -o OUT.csv{own}" for verb in ("forecast", "impute")),
    ]


def _reading_arrays(kind: str, data: dict[str, Any]) -> list[str]:
    if kind == "images":
        shape = ImageFormat(**data).chw
        inputs = [f"# `inputs` has the shape (rows, *{shape}), with pixels from 0 to 1."]
    elif kind == "two_patch":
        inputs = [f"# A row of `inputs` is two patches of {data['width']} values, end to end."]
    else:
        inputs = [
            f"# A row of `inputs` has {[*data['numbers']]!r} as shares of their",
            "# ranges in config.json, then a 1 for each that is missing, then one-hot",
            f"# {[*data['categories']]!r}, each with a last place for a missing value.",
        ]
    return [
        f"# In Python. The logits are those of {data['classes']!r}.",
        *inputs,
        'model, statement = dplib.load("FOLDER")',
        "logits = model(inputs)",
    ]


def _classifying(config: dict[str, Any]) -> list[str]:
    model, columns = config["model"], config["data"]["input"]
    names = [f"texts[{number}]" for number in range(len(columns))]
    if model["prompt"]:
        known = {MASK: "tokenizer.mask_token"} | dict(zip(columns, names, strict=True))
        parts = enumerate(split_prompt(model["prompt"], columns))
        given = " + ".join(known[part] if at % 2 else repr(part) for at, part in parts if part)
    elif len(columns) == 1:
        given = names[0]
    else:
        given = 'texts[0], "\\n".join(texts[1:])'
    pooled = {
        "first": "states[0]",
        "last": "states[-1]",
        "mean": "states.mean(0)",
        "mask": 'states[tokens["input_ids"][0] == tokenizer.mask_token_id][0]',
    }
    return [
        f"# In Python, without dplib. `texts` lists one record's {columns!r}, and the logits",
        f"# are those of {config['data']['classes']!r}. dplib also cuts a record to "
        f"{model['max_input_tokens']} tokens.",
        'model = transformers.AutoModel.from_pretrained("FOLDER")',
        'tokenizer = transformers.AutoTokenizer.from_pretrained("FOLDER")',
        'head = safetensors.torch.load_file("FOLDER/head.safetensors")',
        f'tokens = tokenizer({given}, return_tensors="pt")',
        "states = model(**tokens).last_hidden_state[0]",
        f'features = ({pooled[model["pooling"]]} - head["centre"]) * head["scale"]',
        'logits = head["weight"] @ features + 0.1 * head["bias"]',
    ]


def _code(text: str) -> str:
    """A code span on one line, so that a column's name stays text and never becomes markup."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"
