"""The time of a private step on models with particular layers, beside plain PyTorch and Opacus.

    python -m benchmarks.layers [--models NAME ...] [--rounds 9] [--repeat 4] [--device cuda]

Every step includes the optimiser's update, and a private one includes its noise. The contenders
take turns in one process. Another benchmark can pass its own table of models to `compare`.
"""

import argparse
import statistics
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch

from benchmarks.contenders import CONTENDERS, Step, dplib
from benchmarks.layer_workloads import MODELS
from benchmarks.timing import seconds
from benchmarks.workloads import Workload
from dplib.files import keep_freed_memory
from dplib.privacy.clipping import Clipper, stand_in_like

Models = Mapping[str, Callable[[], Workload]]

_OPACUS = [name for name in CONTENDERS if name.startswith("opacus")]
_CHECKED_ROWS = 6
_CHECKED_NORM = 0.01  # small, so that every row is clipped


def compare(models: Models, with_loop: bool = False) -> None:
    """Read the command line, and print a row of figures for each model."""
    parser = argparse.ArgumentParser(description="Time private steps, layer by layer.")
    parser.add_argument("--models", nargs="+", choices=models, default=[*models])
    parser.add_argument("--opacus", nargs="*", choices=_OPACUS, default=_OPACUS)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--repeat", type=int, default=1, help="copies of each row in a batch")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    warnings.filterwarnings("ignore", "Full backward hook")

    own = {"dplib": dplib} | (
        {"dplib's loop": partial(dplib, microbatch_size=1)} if with_loop else {}
    )
    print(f"| Model | Path | Error | Plain step | {' | '.join(own)} | Opacus at its fastest |")
    print("|---" * (5 + len(own)) + "|")
    for name in options.models:
        path, error = _check(_built(models[name], options.device))
        times = _take_turns(models[name], own, options)
        plain = times.pop("non-private")
        ratios = {
            contender: [own / base for own, base in zip(each, plain, strict=True)]
            for contender, each in times.items()
        }
        ours = " | ".join(_spread(ratios.pop(contender)) for contender in own)
        peer = "fails" if options.opacus else ""
        if ratios:
            best = min(ratios, key=lambda contender: statistics.median(ratios[contender]))
            peer = f"{_spread(ratios[best])}, {best.removeprefix('opacus-')}"
        milliseconds = 1e3 * statistics.median(plain)
        print(
            f"| {name} | {path} | {error:.0e} | {milliseconds:.0f} ms | {ours} | {peer} |",
            flush=True,
        )


def _built(build: Callable[[], Workload], device: str, repeat: int = 1) -> Workload:
    torch.manual_seed(0)
    workload = build()
    workload.model.to(device)
    batch = {key: torch.cat([x] * repeat).to(device) for key, x in workload.batch.items()}
    return replace(workload, batch=batch)


def _take_turns(
    build: Callable[[], Workload],
    own: Mapping[str, Callable[[Workload], Step]],
    options: argparse.Namespace,
) -> dict[str, list[float]]:
    """Return the seconds of each round, for each contender that can run the model."""
    steps: dict[str, Step] = {}
    for name in ("non-private", *own, *options.opacus):
        try:
            step = {**CONTENDERS, **own}[name](_built(build, options.device, options.repeat))
            step()
            step()  # Opacus notices some faults only on its second step
            steps[name] = step
        except Exception:
            if name not in _OPACUS:
                raise
    rounds = [
        [seconds(step, options.device, cpu_time=True) for step in steps.values()]
        for _ in range(options.rounds)
    ]
    return dict(zip(steps, map(list, zip(*rounds, strict=True)), strict=True))


def _check(workload: Workload) -> tuple[str, float]:
    """Return dplib's path, and its relative error against a float64 loop over a few rows."""
    model, loss_fn = workload.model, workload.loss_fn
    batch = {key: x[:_CHECKED_ROWS] for key, x in workload.batch.items()}
    clipper = Clipper(model, loss_fn, stand_in_like(batch), clip_norm=_CHECKED_NORM)
    computed = torch.cat([x.flatten() for x in clipper(batch).gradients.values()]).double()

    parameters = [each for each in model.double().eval().parameters() if each.requires_grad]
    batch = {key: x.double() if x.is_floating_point() else x for key, x in batch.items()}
    expected = torch.zeros_like(computed)
    for row in range(_CHECKED_ROWS):
        loss = loss_fn(model, {key: x[row : row + 1] for key, x in batch.items()}).mean()
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        gradient = torch.cat([each.flatten() for each in gradients])
        expected += gradient * (_CHECKED_NORM / gradient.norm()).clamp(max=1)
    return clipper.path, float((computed - expected).norm() / expected.norm())


def _spread(ratios: list[float]) -> str:
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


if __name__ == "__main__":
    compare(MODELS)
