"""Catches the habits of a plain training loop that would void or waste a private one."""

from contextlib import ExitStack
from functools import cache
from weakref import WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dplib.errors import InputError
from dplib.optim.external import has_stepped, weights_of
from dplib.privacy.statement import Statement

_GUARDS = WeakSet["Guard"]()


class Guard:
    """Refuses a plain backward pass into a model, and checks the first step of each optimiser.

    Attributes:
        is_on: Off during a private step.
        has_gradient: Whether the loop has given the weights a gradient yet.
    """

    def __init__(self, model: nn.Module, statement: Statement | None, until: ExitStack) -> None:
        self.is_on, self.has_gradient = True, False
        self._statement, self._checked = statement, WeakSet[Optimizer]()
        self._weights = {*model.parameters()}
        for weight in (each for each in self._weights if each.is_floating_point()):
            is_trained = weight.requires_grad  # a frozen one may be unfrozen later
            if is_trained or not weight.is_inference():
                hook = weight.requires_grad_().register_post_accumulate_grad_hook(self._refuse)
                weight.requires_grad_(is_trained)
                until.callback(hook.remove)
        _watch_optimizers()
        _GUARDS.add(self)
        until.callback(_GUARDS.discard, self)

    def _refuse(self, weight: Tensor) -> None:
        if self.is_on:
            weight.grad = None
            raise InputError(
                "`loss.backward()` gives a gradient without noise, which the statement would not "
                "cover; call the loop's `backward(batch)` alone, and put any penalty into `loss_fn`"
            )

    def before_step(self, optimizer: Optimizer) -> None:
        """Refuse an optimiser of this model whose first step here shows a mistake."""
        if optimizer in self._checked:
            return
        held = [each for each in weights_of(optimizer) if each.requires_grad]
        if own := [each for each in held if each in self._weights]:
            self._check_is_new(optimizer)
            if self.has_gradient:  # which a closure gives only inside the step
                self._check_gradients(own, held)
        self._checked.add(optimizer)

    def _check_is_new(self, optimizer: Optimizer) -> None:
        statement = self._statement
        if (
            statement
            and not (statement.ancestors or statement.unrelated)
            and has_stepped(optimizer)
        ):
            raise InputError(
                "the optimiser has taken steps that the statement does not cover, as when a script "
                "resumes from its own checkpoint. To continue a private training, use `fit` with "
                "`checkpoint`, or start from `dplib.load` of its release. If those steps were on "
                "public data, build a new optimiser"
            )

    def _check_gradients(self, own: list[Tensor], held: list[Tensor]) -> None:
        # A noised gradient is never all zeros.
        if not any(x.grad is not None and (not self._statement or x.grad.any()) for x in own):
            raise InputError(
                "the gradient was cleared before the optimiser's step, so nothing would be learnt; "
                "call `zero_grad` before the loop's `backward`, or after the step"
            )
        if any(each.grad is None for each in held if each not in self._weights):
            raise InputError(
                "the optimiser has weights that are not the model's, and they get no gradient; "
                "give the loop one module that holds all that is trained"
            )


@cache
def _watch_optimizers() -> None:
    """One lasting hook, since a loop that is collected inside a step could not remove its own."""

    def before_step(optimizer: Optimizer, *_: object) -> None:
        for guard in [*_GUARDS]:
            guard.before_step(optimizer)

    register_optimizer_step_pre_hook(before_step)
