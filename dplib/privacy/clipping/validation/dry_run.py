"""The conditions of a dry run, in which a model is checked: perturbed weights, no randomness."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dplib.privacy.clipping.fast.layers import Arguments
from dplib.privacy.clipping.fast.recording import _BERNOULLI, _DRAWS, _INTEGER, _UNIFORM
from dplib.privacy.clipping.recomputation import RecomputedMode

_FUSED_DROPOUT = frozenset(
    [
        "scaled_dot_product_attention",
        "multi_head_attention_forward",
        "lstm",
        "gru",
        "rnn_tanh",
        "rnn_relu",
    ]
)
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@contextmanager
def perturbed(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Point parameters at noisy copies, since a zero gate or adapter hides whatever is behind it.

    The modules stay the same objects, so a loss that closes over them sees the copies too.
    """
    originals = [(parameter, parameter.data) for parameter in parameters]
    try:
        for seed, (parameter, values) in enumerate(originals):
            generator = torch.Generator(values.device).manual_seed(seed)
            size = float(torch.linalg.vector_norm(values)) / math.sqrt(max(values.numel(), 1))
            fan_in = max(math.prod(values.shape[1:]), 1)
            reach = 0.1 * (size if math.isfinite(size) else 0) + 0.2 / math.sqrt(fan_in)
            noise = torch.empty_like(values).uniform_(-reach, reach, generator=generator)
            parameter.data = noise.add_(values)
        yield
    finally:
        for parameter, values in originals:
            parameter.data = values


class Generators:
    """The state of torch's global generators, as it was when this was made."""

    def __init__(self, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index or 0])
        self._states = [generator.get_state() for generator in self._generators]

    def moved(self) -> bool:
        pairs = zip(self._generators, self._states, strict=True)
        return not all(torch.equal(generator.get_state(), state) for generator, state in pairs)

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)

    def seed(self, seed: int) -> None:
        for generator in self._generators:
            generator.manual_seed(seed)


class DeterministicMode(RecomputedMode):
    """Turns dropout off, and gives every row the same draws whichever rows are beside it.

    `model.eval()` would also skip whatever else the model does only in training.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Arguments | None = None
    ) -> Any:
        self.follow_checkpoint()
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if "dropout" in name or name in _FUSED_DROPOUT:
            args = [0.0 if isinstance(value, float) else value for value in args]
            kwargs = kwargs | dict.fromkeys({"p", "dropout_p"} & kwargs.keys(), 0.0)
        if name not in _DRAWS:
            return func(*args, **kwargs)

        generators = Generators(self._device)
        draws = func(*args, **{key: value for key, value in kwargs.items() if key != "generator"})
        generators.restore()
        with torch.no_grad():
            return draws.copy_(_fixed_draws(name, draws, args, kwargs))


def _fixed_draws(name: str, draws: Tensor, args: Any, kwargs: Arguments) -> Tensor:
    """Values in the usual range of the draw, which vary along the last dimension only."""
    if name in _INTEGER:
        bounds = [value for value in args if isinstance(value, int)]
        has_low = len(bounds) + ("high" in kwargs) == 2
        return torch.tensor(kwargs.get("low", bounds[0] if has_low else 0))
    steps = torch.arange(draws.shape[-1]) if draws.dim() > 1 else torch.tensor(0)
    uniform = (0.3 + _GOLDEN_RATIO * steps) % 1
    if name in _BERNOULLI:
        return uniform < 0.7
    return uniform if name in _UNIFORM else 1 - 2 * uniform
