"""What share of a private GPT-2 step of 1,024 examples goes to noise.

python -m benchmarks.noise [--device cuda]

One micro-batch is timed, and counted as often as the step would run it.
"""

from typing import Any

import torch
import torch.nn.functional as F
import typer
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.timing import median_seconds
from dplib.files import keep_freed_memory
from dplib.privacy.clipping import Batch, Clipper
from dplib.privacy.mechanism import GaussianSum
from dplib.privacy.stream import SecretStream

EXAMPLES, TOKENS = 1024, 64


def main(device: str = "cpu") -> None:
    keep_freed_memory()
    rows = 4 if device == "cpu" else 128
    model: Any = GPT2LMHeadModel(GPT2Config(use_cache=False))
    model.to(device).eval()
    batch = {"tokens": torch.randint(model.config.vocab_size, (rows, TOKENS))}
    example_batch = {"tokens": batch["tokens"][:4, :8]}
    clipper = Clipper(model, _loss, example_batch, clip_norm=1.0)
    mechanism = GaussianSum(bound=1.0, noise_multiplier=1.0, expected_batch_size=EXAMPLES)
    gradients = clipper(batch).gradients

    noise = median_seconds(lambda: mechanism.privatize(gradients, SecretStream()), device)
    clipping = median_seconds(lambda: clipper(batch), device) * EXAMPLES / rows
    share = noise / (noise + clipping)
    print(f"noise {1e3 * noise:.2f} ms, gradients {1e3 * clipping:.2f} ms: {share:.2%}")


def _loss(model: Any, batch: Batch) -> torch.Tensor:
    logits = model(batch["tokens"]).logits[:, :-1].float()
    losses = F.cross_entropy(
        logits.flatten(0, 1), batch["tokens"][:, 1:].flatten(), reduction="none"
    )
    return losses.view(len(logits), -1).mean(1)


if __name__ == "__main__":
    typer.run(main)
