"""The models and batches that clipping is timed on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dplib.privacy.clipping import Batch, LossFn

_CHANNELS = 8
_LANGUAGE_MODEL = "distilbert/distilgpt2"


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    loss_fn: LossFn
    batch: Batch
    # A large model sums many micro-batches for each update, so its noise and update are left out.
    updates: bool = True

    @property
    def rows(self) -> int:
        return len(next(iter(self.batch.values())))


class DiTBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 6 * width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        modulations = self.modulation(F.silu(condition))[:, None].chunk(6, dim=2)
        for branch, (shift, scale, gate) in (
            (self._attend, modulations[:3]),
            (self.mlp, modulations[3:]),
        ):
            x = x + gate * branch(F.layer_norm(x, x.shape[2:]) * (1 + scale) + shift)
        return x

    def _attend(self, x: Tensor) -> Tensor:
        heads = self.query_key_value(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads.unbind())
        return self.attention_out(attended.transpose(1, 2).flatten(2))


class DiT(nn.Module):
    """Four AdaLN blocks with four heads."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Linear(_CHANNELS, width)
        self.condition = nn.Sequential(
            nn.Linear(_CHANNELS, width), nn.SiLU(), nn.Linear(width, width)
        )
        self.blocks = nn.ModuleList(DiTBlock(width) for _ in range(4))
        self.head = nn.Linear(width, _CHANNELS)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        x, condition = self.embed(x), self.condition(condition)
        for block in self.blocks:
            x = block(x, condition)
        return self.head(F.layer_norm(x, x.shape[2:]))


def dit(width: int, tokens: int, rows: int) -> Workload:
    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        return (model(batch["x"], batch["condition"]) - batch["noise"]).square().mean((1, 2))

    batch = {key: torch.randn(rows, tokens, _CHANNELS) for key in ("x", "noise")}
    return Workload(DiT(width), loss_fn, batch | {"condition": torch.randn(rows, _CHANNELS)})


def mnist_cnn(rows: int = 256) -> Workload:
    """The layer sizes of Opacus's MNIST example: 26,010 parameters."""
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=3), nn.ReLU(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.ReLU(), nn.MaxPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10)),
    )

    def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(model(batch["image"]), batch["label"], reduction="none")

    batch = {"image": torch.randn(rows, 1, 28, 28), "label": torch.randint(10, (rows,))}
    return Workload(model, loss_fn, batch)


class Logits(nn.Module):
    """A language model with one position id for each token, which Opacus needs."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, ids: Tensor) -> Tensor:
        positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids).contiguous()
        return self.inner(ids, position_ids=positions, use_cache=False).logits


def distilgpt2(rows: int = 8, length: int = 82) -> Workload:
    """Pretrained weights on English prose, padded on the right, with dropout off."""
    from transformers import AutoTokenizer, GPT2LMHeadModel

    dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    model = GPT2LMHeadModel.from_pretrained(_LANGUAGE_MODEL, **dropouts)  # type: ignore[arg-type]
    prose = " ".join(topics["execmodel"].split()[: rows * length])
    tokens = torch.tensor(AutoTokenizer.from_pretrained(_LANGUAGE_MODEL)(prose)["input_ids"])
    ids = tokens[: rows * length].view(rows, length)
    padding = torch.arange(length) >= torch.linspace(length // 2, length, rows)[:, None] - 1
    batch = {
        "ids": ids.masked_fill(padding, 0),
        "labels": ids.roll(-1, 1).masked_fill(padding, -100),
    }

    return Workload(Logits(model).train(), _next_token_loss, batch, updates=False)


def llama(rows: int = 32, length: int = 64) -> Workload:
    """Three layers of width 256, with random weights and tokens."""
    from transformers.models.llama.configuration_llama import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaForCausalLM

    sizes: dict[str, Any] = {"hidden_size": 256, "intermediate_size": 688, "vocab_size": 2048}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=3, num_attention_heads=4, **sizes))
    return _on_random_tokens(model, rows, length, updates=False)


def gpt2(rows: int = 32, length: int = 128) -> Workload:
    """All 12 layers, with random weights and tokens, and dropout off. It is sized for a GPU."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    return _on_random_tokens(GPT2LMHeadModel(config), rows, length, updates=True)


def _on_random_tokens(model: Any, rows: int, length: int, updates: bool) -> Workload:
    ids = torch.randint(model.config.vocab_size, (rows, length))
    batch = {"ids": ids, "labels": ids.roll(-1, 1)}
    return Workload(Logits(model).train(), _next_token_loss, batch, updates)


def _next_token_loss(model: nn.Module, batch: Batch) -> Tensor:
    logits, labels = model(batch["ids"]), batch["labels"]
    losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return losses.view_as(labels).sum(1) / (labels != -100).sum(1)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "dit-64": partial(dit, width=64, tokens=24, rows=256),
    "dit-128": partial(dit, width=128, tokens=168, rows=64),
    "cnn": mnist_cnn,
    "llama": llama,
    "distilgpt2": distilgpt2,
    "gpt2": gpt2,
}
FOR_A_CPU = [name for name in WORKLOADS if name != "gpt2"]
