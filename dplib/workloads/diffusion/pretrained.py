"""Zero-shot forecasts by a pretrained Chronos-Bolt or Chronos-2, which cost no privacy.

The networks are called directly, since Chronos's pipelines give no gradient for an attack.

Shapes: B rows, C channels, S series, T steps of history, H of the horizon, Q the network's levels.
"""

import math
from contextlib import suppress
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from dplib.data.series.config import SeriesFormat
from dplib.errors import InputError
from dplib.hub import import_transformers, load_network, opening
from dplib.privacy.clipping import Batch
from dplib.workloads.diffusion import pretrained_files
from dplib.workloads.diffusion.forecaster import Forecaster, Prediction
from dplib.workloads.diffusion.marginals import LEVELS, Marginals
from dplib.workloads.diffusion.windows import WindowShape

_STEPS_AT_ONCE = 32_000  # of history, over all series, in one pass
_MOST_KEPT = 8_000_000  # numbers in the answers that are remembered
_MOST_DEVIATIONS = 100  # by which a covariate may differ from its history, which may be flat


class Pretrained:
    """A frozen forecaster. A row's answer depends on that row alone."""

    def __init__(self, name: str, network: Any) -> None:
        self.name, self.network = name, network.eval().requires_grad_(False)
        self.takes_covariates = type(network).__name__ == pretrained_files.CHRONOS_2
        self.levels = torch.tensor(network.chronos_config.quantiles)
        self._answers: dict[Any, Tensor] = {}
        # Its own scaling finds gaps by NaN, which would spoil the gradient and could reach other
        # rows. The series are standardized here instead.
        network.instance_norm.register_forward_pre_hook(lambda _, args: (args[0], (0.0, 1.0)))

    @staticmethod
    def open(name: str, folder: Path | None = None) -> "Pretrained":
        """The model of this name on the hub, or in a folder of this name, or else in `folder`."""
        pretrained_files.require_extra()
        folder = folder or pretrained_files.find_folder(name)
        return _load(name, folder, pretrained_files.digest_of(folder))

    def marginals(self, batch: Batch, context: int) -> Marginals:
        """Forecast each row's `positions` from its first `context` steps. See `are_forecasts`."""
        self.network.to(batch["values"].device)
        rows, channels, length = batch["values"].shape
        values, known = (
            batch["values"],
            F.pad(batch["observed"][..., :context], (0, length - context)),
        )
        if self.takes_covariates and "covariates" in batch:
            values = torch.cat([values, batch["covariates"]], 1)
            known = torch.cat([known, batch["known"]], 1)
        first = max(context - self.network.chronos_config.context_length, 0)
        values, known, context = values[..., first:], known[..., first:], context - first
        scaled, centre, deviation = _standardized(values, known, context)

        run = self._run if scaled.requires_grad else self._run_new_rows
        own = run(scaled, known, context)[:, :channels]  # (B, C, H, Q)
        mean, quantiles = _with_tails(own.sort().values, self.levels.to(own))

        steps = (batch["positions"] - first - context).clamp(min=0)
        index = torch.arange(rows, device=steps.device)[:, None], slice(None), steps
        centre, deviation = centre[:, :channels], deviation[:, :channels]
        return Marginals(
            centre + deviation * mean[index].transpose(1, 2),
            centre[..., None] + deviation[..., None] * quantiles[index].transpose(1, 2),
        )

    def forecaster(
        self, shape: WindowShape, format: SeriesFormat, device: torch.device
    ) -> Forecaster:
        """This model alone, as a baseline for forecasts. Its samples' steps are independent."""

        def marginals(batch: Batch) -> Marginals:
            return self.marginals(batch, shape.context)

        def predict(batch: Batch, noise: Tensor, sampling_steps: int) -> Prediction:
            found = marginals(batch)
            return Prediction(found.mean, found.values_of(noise))

        return Forecaster(predict, shape, format, 0, device, marginals)

    def _run_new_rows(self, values: Tensor, known: Tensor, context: int) -> Tensor:
        """Like `_run`, but once for each history, whose quantiles and paths both ask for it."""
        form, rows = (context, values.shape[1:], values.device), values.where(known, torch.nan)
        keys = [(form, blake2b(row.tobytes()).digest()) for row in rows.cpu().numpy()]
        found = {key: self._answers.get(key) for key in keys}
        if new := {key: row for row, key in enumerate(keys) if found[key] is None}:
            answers = self._run(values[[*new.values()]], known[[*new.values()]], context)
            if len(self._answers) * answers[0].numel() > _MOST_KEPT:
                self._answers.clear()
            found |= (added := dict(zip(new, answers, strict=True)))
            self._answers |= added
        return torch.stack([cast(Tensor, found[key]) for key in keys])

    def _run(self, values: Tensor, known: Tensor, context: int) -> Tensor:
        """(B, S, H, Q) quantiles of standardized series."""
        run = self._chronos_2 if self.takes_covariates else self._bolt
        size = max(_STEPS_AT_ONCE // (values.shape[1] * context), 1)
        pieces = zip(values.split(size), known.split(size), strict=True)
        return torch.cat([run(*piece, context) for piece in pieces])

    def _bolt(self, values: Tensor, known: Tensor, context: int) -> Tensor:
        """Each channel alone. Steps past the network's horizon are forecast across a gap.

        Chronos's pipeline feeds each quantile back in instead, which takes nine times as long and
        makes the intervals too narrow.
        """
        series, mask = values.flatten(0, 1), known.flatten(0, 1)
        ends = range(context, values.shape[2], self.network.chronos_config.prediction_length)
        blocks = [self.network(series[:, :end], mask[:, :end]).quantile_preds for end in ends]
        quantiles = torch.cat(blocks, 2)[..., : values.shape[2] - context]
        return quantiles.transpose(1, 2).unflatten(0, values.shape[:2])

    def _chronos_2(self, values: Tensor, known: Tensor, context: int) -> Tensor:
        """A row's channels and covariates attend to each other, and to no other row's."""
        rows, series, length = values.shape
        horizon, values, known = length - context, values.flatten(0, 1), known.flatten(0, 1)
        quantiles = self.network(
            context=values[:, :context],
            context_mask=known[:, :context],
            group_ids=torch.arange(rows, device=values.device).repeat_interleave(series),
            future_covariates=values[:, context:],
            future_covariates_mask=known[:, context:].to(values),
            num_output_patches=math.ceil(horizon / self.network.chronos_config.output_patch_size),
        ).quantile_preds
        return quantiles[..., :horizon].transpose(1, 2).unflatten(0, (rows, series))


@lru_cache(maxsize=2)
def _load(name: str, folder: Path, digest: str) -> Pretrained:
    """Once for the baseline and the blend. The digest only tells the cache of changed files."""
    is_bolt = pretrained_files.architecture(name, folder) == pretrained_files.BOLT
    import_transformers()
    from chronos import Chronos2Model
    from chronos.chronos_bolt import ChronosBoltModelForForecasting

    with opening(name, pretrained_files.NAME_ONE):
        kind = ChronosBoltModelForForecasting if is_bolt else Chronos2Model
        network, missing = load_network(kind, str(folder))
    if missing:
        raise InputError(f"the model {name!r} lacks some of its weights; get its files again")
    return Pretrained(name, network)


def open_default() -> Pretrained | None:
    """The zero-shot baseline, wherever the extra is installed and the weights can be had."""
    if name := pretrained_files.available_default():
        with suppress(InputError):  # damaged files must not cost an evaluation
            return Pretrained.open(name)
    return None


def are_forecasts(batch: Batch, context: int) -> Tensor:
    """(rows,) whether a row observes nothing past its context, and wants nothing within it."""
    is_inside = batch["wanted"] & (batch["positions"] < context)[:, None]
    return ~(batch["observed"][..., context:].any((1, 2)) | is_inside.any((1, 2)))


def _standardized(values: Tensor, known: Tensor, context: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each series in units of its context, with 0 where unknown; and its mean and deviation."""
    exact, seen = values.double(), known[..., :context]  # a large square overflows in float32
    count = seen.sum(2, keepdim=True).clamp(min=1)
    centre = exact[..., :context].where(seen, 0).sum(2, keepdim=True) / count
    errors = (exact - centre).where(known, 0)
    deviation = (errors[..., :context].square().sum(2, keepdim=True) / count + 1e-30).sqrt()
    scaled = (errors / deviation).clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
    return scaled.float(), centre.float(), deviation.float()


def _with_tails(quantiles: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """The mean, and the quantiles at `LEVELS`, of sorted quantiles at the network's `levels`.

    The tails are exponential, at the rate of the outer gaps. Bolt has only deciles, and their
    average is well below the mean of a skewed load.
    """
    lowest, highest, below, above = (
        quantiles[..., :1],
        quantiles[..., -1:],
        levels[0],
        1 - levels[-1],
    )
    low_scale = (quantiles[..., 1:2] - lowest) / (levels[1] / below).log()
    high_scale = (highest - quantiles[..., -2:-1]) / ((1 - levels[-2]) / above).log()
    tails = below * (lowest - low_scale) + above * (highest + high_scale)
    mean = torch.trapezoid(quantiles, levels) + tails[..., 0]

    wanted = levels.new_tensor(LEVELS)
    inner = wanted.clamp(levels[0], levels[-1])
    upper = torch.searchsorted(levels, inner).clamp(min=1)
    share = (inner - levels[upper - 1]) / (levels[upper] - levels[upper - 1])
    found = quantiles[..., upper - 1].lerp(quantiles[..., upper], share)
    found = found - low_scale * (below / wanted).log().clamp(min=0)
    return mean, found + high_scale * (above / (1 - wanted)).log().clamp(min=0)
