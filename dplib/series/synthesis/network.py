"""The generator: the paid statistics, and a denoiser of a week's shape.

Shapes: B weeks, D days, S steps of each day, W the width.
"""

from torch import Tensor, nn

from dplib.params.synthesis import SynthesisModel
from dplib.privacy.clipping import Batch
from dplib.series.adaln import AdaLNZero
from dplib.series.denoiser import mlp, zeroed
from dplib.series.synthesis.features import CONDITIONS, LINEAR, STEP_FEATURES
from dplib.series.synthesis.population import Population


class Denoiser(nn.Module):
    """Predicts v. Steps hear of each other through means alone, so any of a day's will do."""

    def __init__(self, settings: SynthesisModel) -> None:
        super().__init__()
        width, condition_width = settings.width, settings.condition_width
        self.condition = mlp(CONDITIONS, 2 * width, condition_width)
        self.to_steps = nn.Linear(STEP_FEATURES, width)
        self.adalns = nn.ModuleList(
            AdaLNZero(width, condition_width, settings.bounds) for _ in range(settings.depth)
        )
        self.mlps = nn.ModuleList(mlp(width, width, width) for _ in range(settings.depth))
        self.pools = nn.ModuleList(Pool(width, condition_width) for _ in range(settings.depth - 1))
        self.condition_readout = zeroed(nn.Linear(condition_width, width + LINEAR))
        self.from_steps = zeroed(nn.Linear(width, 1))

    def forward(self, steps: Tensor, conditions: Tensor) -> Tensor:
        """(B, D, S) from (B, D, S, STEP_FEATURES) and (B, CONDITIONS)."""
        condition, days = self.condition(conditions), steps.shape[1]
        x = self.adalns[0](self.to_steps(steps.flatten(1, 2)), condition, self.mlps[0])
        for pool, adaln, branch in zip(self.pools, self.adalns[1:], self.mlps[1:], strict=True):
            x, condition = pool(x.unflatten(1, (days, -1)), condition)
            x = adaln(x, condition, branch)
        # The best linear filter differs with the noise and the home, so its taps are predicted.
        readout, taps = self.condition_readout(condition)[:, None].split([x.shape[2], LINEAR], 2)
        filtered = (steps[..., :LINEAR].flatten(1, 2) * taps).sum(2)
        v = self.from_steps(x)[..., 0] + (x * readout).mean(2) + filtered
        return v.unflatten(1, (days, -1))


class Pool(nn.Module):
    """Tells each step of its time of day and of its day, and the condition of the whole week."""

    def __init__(self, width: int, condition_width: int) -> None:
        super().__init__()
        self.by_time, self.by_day = mlp(width, width, width), nn.Linear(width, width)
        self.to_condition = mlp(width, width, condition_width)

    def forward(self, x: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        """`x` is (B, D, S, W), and comes back as (B, D * S, W)."""
        times, days = x.mean(1), x.mean(2)
        x = x + self.by_time(times)[:, None] + self.by_day(days)[:, :, None]
        return x.flatten(1, 2), condition + self.to_condition(days.mean(1))


class Generator(nn.Module):
    """All that a release holds."""

    def __init__(self, settings: SynthesisModel, period: int, cap: float) -> None:
        super().__init__()
        self.population = Population(period, cap)
        self.denoiser = Denoiser(settings)


def loss(generator: nn.Module, batch: Batch) -> Tensor:
    """(weeks,) the mean squared error of v, over each week's observed readings."""
    v = generator.get_submodule("denoiser")(batch["steps"], batch["conditions"])
    errors = (v - batch["v"]).square() * batch["observed"]
    return errors.sum((1, 2)) / batch["observed"].sum((1, 2)).clamp(min=1)
