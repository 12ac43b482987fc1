"""The private step in a training loop of the caller's own."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from dplib.errors import InputError
from dplib.fitting.accounts import Account
from dplib.fitting.data import Units
from dplib.fitting.datasets import Collate
from dplib.fitting.guards import Guard
from dplib.fitting.run import Run, check_call
from dplib.optim.external import GradientWriter
from dplib.privacy.clipping import Style
from dplib.privacy.statement import Statement
from dplib.release.loading import Release
from dplib.training.distributed.process_group import ProcessGroup, torchrun_size

_HALVES = (torch.float16, torch.bfloat16)


class PoissonBatch:
    """The units of one step, each of which joined by a coin of its own. It may be empty.

    Who is in a batch is private. It is yours to look at, but must decide nothing of the training.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._step = run, run.trainer.steps_taken

    @cached_property
    def indices(self) -> list[int]:
        """Where the batch's rows are in the data."""
        return [*map(int, self._run.data.items_of(self._run.trainer.sample(self._step)))]

    def rows(self) -> Any:
        """Read and collate the rows, for your own metrics. An empty batch gives None."""
        return self._run.data.collated(self.indices) if self.indices else None

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, key: object) -> NoReturn:
        raise InputError(
            "pass this batch whole to the loop's `backward`, which gives its rows to `loss_fn`; "
            "for metrics of your own, it has `rows()`"
        )


class PrivateLoop:
    """Yields Poisson batches, turns each into a noised gradient, and writes the statement.

    Iterate over it once for each epoch, as over a `DataLoader`; with `steps`, once in all. Call
    `backward` on every batch, and do what you like with the gradient. The guarantee holds if that,
    and when you stop, depend on the private data only through those gradients.

    Args:
        model: Any module, on the device where it is to be trained.
        loss_fn, data, population, delta, epsilon, noise_multiplier, epochs, steps, batch_size,
            units, unit_name, unrelated, collate_fn, account, private, clipping, microbatch_size,
            autocast, stand_in, ragged: As for `fit`.
        clip_norm: The bound on a unit's gradient.
        processes: Under torchrun, 1 says that this process is meant to train a model of its own.

    Example:
        >>> model, data = nn.Linear(4, 1), {"x": torch.randn(1000, 4)}
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> loss_fn = lambda model, batch: model(batch["x"]).square()
        >>> settings = {"population": 1000, "epsilon": 3, "delta": 1e-5, "steps": 5}
        >>> loop = PrivateLoop(model, loss_fn, data, **settings)
        >>> for batch in loop:
        ...     optimizer.zero_grad()
        ...     loss = loop.backward(batch)
        ...     optimizer.step()
        >>> round(loop.release().statement.epsilon, 1)
        3.0
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any, Any], Tensor],
        data: Any,
        *,
        population: int | None = None,
        delta: float | None = None,
        epsilon: float | None = None,
        noise_multiplier: float | None = None,
        epochs: float | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        units: Units | None = None,
        unit_name: str | None = None,
        unrelated: Collection[str] = (),
        collate_fn: Collate | None = None,
        account: Account | str | None = None,
        private: bool = True,
        clip_norm: float = 1.0,
        clipping: Style | None = None,
        microbatch_size: int | None = None,
        autocast: bool = False,
        stand_in: Any = None,
        ragged: Mapping[Any, Any] | None = None,
        processes: int | None = None,
    ) -> None:
        arguments = {key: value for key, value in locals().items() if key != "self"}
        check_call(model, loss_fn)
        weights = [each for each in model.parameters() if each.requires_grad]
        if processes != 1 and (processes is not None or _is_one_of_several()):
            raise InputError(
                "a loop trains in one process, so each of several would spend an epsilon of its "
                "own; use `fit`, which shares one training among those of torchrun, or pass "
                "`processes=1` if this one is meant to train alone"
            )
        if epochs is None and steps is None:
            raise InputError(
                "give `epochs` or `steps`, since the noise depends on how many there are"
            )
        if isinstance(clip_norm, str):
            raise InputError(
                "your own loop needs a number in `clip_norm`; `fit` can find one itself"
            )
        if any(each.dtype in _HALVES for each in weights):
            raise InputError(
                "half-precision weights would lose the small updates of a private training; call "
                "`model.float()`, or use `fit`, which trains float32 copies"
            )
        arguments |= {"device": weights[0].device if weights else "cpu", "ema": 0.0}
        self._run = run = Run("PrivateLoop", arguments, GradientWriter, ProcessGroup())
        run.state()
        self._per_pass = run.settings.steps_per_epoch if steps is None else steps
        self._drawn: PoissonBatch | None = None
        self._release: Release | None = None

        self._stack = ExitStack()
        self._note_values = self._stack.enter_context(run.training())
        self._guard = Guard(model, run.statement, self._stack)
        weakref.finalize(self, self._stack.close)  # also at exit, while torch is still whole

    @property
    def steps(self) -> int:
        """The number of steps in the plan, over all epochs."""
        return self._run.trainer.mechanism.steps

    @property
    def statement(self) -> Statement | None:
        """What the whole plan costs, however early you stop. Without privacy, it is None."""
        return self._run.statement

    def __len__(self) -> int:
        return min(self._per_pass, self.steps)

    def __iter__(self) -> Iterator[PoissonBatch]:
        """Yield the rest of the present epoch. A batch that was only looked at comes again."""
        trainer = self._run.trainer
        self._check_has_steps()
        end = min((trainer.steps_taken // self._per_pass + 1) * self._per_pass, self.steps)
        try:
            while trainer.steps_taken < end:
                self._drawn = batch = (
                    PoissonBatch(self._run) if self._drawn is None else self._drawn
                )
                yield batch
                if self._drawn is batch:
                    raise InputError(
                        "a batch was skipped, and the rest would then be no Poisson sample; call "
                        "`backward` on every batch, also on an empty one"
                    )
        finally:
            self._note_values()

    def backward(self, batch: PoissonBatch) -> Tensor:
        """Add the batch's clipped and noised mean gradient to each weight's `grad`.

        Returns:
            The mean loss of the batch's units, or 0 if it has none. It is exact, and so private.
        """
        if not isinstance(batch, PoissonBatch) or batch._run is not self._run:
            raise InputError(
                "this loop did not draw that batch, and epsilon holds only for its own samples; "
                "iterate over the loop in place of the `DataLoader`"
            )
        if batch is not self._drawn:
            raise InputError(
                "this batch has been used, and a second gradient of it is not paid for; call "
                "`backward` once for each batch"
            )
        self._check_has_steps()
        self._run.watch.check(has_steps_left=True)
        self._drawn, self._guard.is_on = None, False
        try:
            self._run.trainer.step()
            self._guard.has_gradient = True
        finally:
            self._guard.is_on = True
        return self._run.take_losses().mean().nan_to_num().float()

    def release(self) -> Release:
        """End the training, and return the model with its statement, ready for `save`."""
        if self._release is None:
            self._run.watch.check(has_steps_left=False)
            self._release = self._run.release()
            self._stack.close()  # a loop whose release is refused stays guarded
        return self._release

    def _check_has_steps(self) -> None:
        if self._release is not None:
            raise InputError("this loop has made its release; to train on, make a new loop")
        if self._run.trainer.steps_taken >= self.steps:
            raise InputError(
                f"all {self.steps} steps of the plan have been taken, and epsilon covers no more; "
                "give the loop as many `epochs` or `steps` as you run"
            )


def _is_one_of_several() -> bool:
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torchrun_size() > 1 or (has_group and torch.distributed.get_world_size() > 1)
