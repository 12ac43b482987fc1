"""The line that explains a slow path: the layer, the cause, and what would make it fast."""

import re
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from dplib.privacy.clipping.batches import Batch, count_rows
from dplib.privacy.clipping.bound.reference import mean_gradient, python_backward
from dplib.privacy.clipping.bound.state import describe, forgetting, has_backward_hooks
from dplib.privacy.clipping.fast.frames import running_layer
from dplib.privacy.clipping.fast.recording import READS, name_of, record, tensors_in
from dplib.privacy.clipping.fast.routes import Unsupported
from dplib.privacy.clipping.row_loss import RowLoss
from dplib.privacy.clipping.validation.dry_run import Generators

Layer = nn.Module | None  # None stands for the code of `loss_fn`

_REALISTIC = "pass a stand_in of three made-up rows that differ and look like real ones"
_BY_ROW = "compute each row from that row alone"
_ROWS_FIRST = "keep the rows along the first dimension, or along one of their own, at this layer"
_WHERE = "keep the values in tensors, and choose between results with torch.where"
# The first pattern that a cause matches gives its remedy.
_REMEDIES = {
    "autocast": "turn autocast off",
    "half precision": "remove the cast, so that it computes in float32",
    "meets complex numbers": "compute the real and imaginary parts apart at this layer",
    "counts its ids": "turn scale_grad_by_freq off",
    "break ties": "use max(dim) or min(dim), or pad to a fixed length and leave ragged out",
    "too narrow": (
        "pass a stand_in with three or more positions, or pad that key to a fixed length and "
        "leave it out of ragged"
    ),
    "used by embedding_bag,": "give it the table itself, or bags of one width and no offsets",
    "used by __setitem__": "use torch.where in place of the assignment",
    r"used by \w+_,": "compute a new tensor, as with x = x * y in place of x *= y",
    "used by __getitem__": "look the rows up with nn.Embedding",
    "used by repeat,": "use expand in place of repeat",
    "no rule for|cannot see it|disagree on": (
        "freeze that parameter, or use it only through linear, matmul, a convolution, + or *"
    ),
    "is not the batch|not kept apart": _ROWS_FIRST,
    "is large": "use that parameter directly, without computing another weight from it",
    "written in Python": "write it with ordinary PyTorch calls, and no autograd.Function",
    "TorchScript": "use the plain module, neither scripted nor traced",
    "a hook on a gradient": "remove the hook",
    r"into Python \(tolist": f"{_WHERE}; pack_padded_sequence takes its lengths as a tensor",
    "values of the batch into Python|branches on the whole batch": _WHERE,
    "took a branch": "pass a stand_in that takes that branch, or choose with torch.where",
    "the shape that": "keep shapes fixed, and multiply by a mask in place of selecting or slicing",
    "random draw|one random value": "draw a value for each row, or turn the draw off",
    "draws random numbers": "draw only with dropout, rand, randn, randint or bernoulli",
    "change with the number of rows": "work on all rows at once, with no Python loop over them",
    "one part per row|picks rows|along the batch|slightly with the other rows": (
        f"{_BY_ROW}, with no sorting, pooling or selecting across the batch"
    ),
    "a recurrence passes on": (
        "compute frozen steps once before training, or train them with no detach or no_grad"
    ),
    "sorted by length": "pass enforce_sorted=False",
    "packed with it": "mask the outputs past each row's length, or use the last hidden state",
    "shorter than|cannot be packed": "pass a stand_in whose rows have valid lengths that differ",
    "stand-in": _REALISTIC,
}


def explain(row_loss: RowLoss, error: Exception, example_batch: Batch | None = None) -> str:
    """Say why a model takes the loop. It is run again only if an example batch is given."""
    model, why = row_loss.model, str(error).partition("; pass ")[0]
    if not isinstance(error, Unsupported):
        message = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"
        why = f"the checks failed on the stand-in's made-up rows ({message})"
    remedies = (remedy for cause, remedy in _REMEDIES.items() if re.search(cause, why))
    remedy = next(remedies, _BY_ROW) if isinstance(error, Unsupported) else _REALISTIC
    if "took a branch" in why and any(isinstance(x, nn.RNNCellBase) for x in model.modules()):
        remedy = f"call each cell as often as on the stand-in, or use nn.LSTM; or {remedy}"

    layer: Layer = model
    with suppress(Exception), forgetting(model):  # a search that fails leaves the whole model
        layer = _layer(replace(row_loss, may_fail=True, autocast=False), error, example_batch)
    names = (describe(name, each) for name, each in model.named_modules() if id(each) == id(layer))
    return f"In {next(names, 'loss_fn')}, {why}. To make it fast, {remedy}."


def _layer(row_loss: RowLoss, error: Exception, example_batch: Batch | None) -> Layer:
    model, why = row_loss.model, str(error)
    if isinstance(error, Unsupported):
        if error.call:
            return error.call.layer
        for name in row_loss.parameters:
            if why.startswith(f"{name} is ") or f"gradient of {name} " in f"{why} ":
                return _owner(model, name)
        if "hook" in why:
            return _innermost(model, has_backward_hooks)
        if "pack" in why:
            return next(each for each in model.modules() if isinstance(each, nn.RNNBase))
        if "TorchScript" in why:
            return next(x for x in model.modules() if isinstance(x, torch.jit.ScriptModule))
        for cause, search in _SEARCHES.items():
            if cause in why and example_batch:
                return search(row_loss, example_batch)
    frames = [*traceback.walk_tb(error.__traceback__)][::-1]
    in_loss = any(frame.f_code is RowLoss.losses.__code__ for frame, _ in frames)
    layer = running_layer(frames, set(model.modules()))
    return layer if in_loss else model


def _owner(model: nn.Module, parameter: str) -> nn.Module:
    return model.get_submodule(parameter.rpartition(".")[0])


def _innermost(module: nn.Module, has_it: Callable[[nn.Module], bool]) -> nn.Module:
    child = next(filter(has_it, module.children()), None)
    return module if child is None else _innermost(child, has_it)


def _three_rows(row_loss: RowLoss, example_batch: Batch) -> Batch:
    return row_loss.take(example_batch, torch.arange(3) % count_rows(example_batch))


def _first_to(show: Callable[[Tensor], object], row_loss: RowLoss, example_batch: Batch) -> Layer:
    """Return the first layer to finish whose output shows something that its input did not."""
    found: list[nn.Module] = []

    def look(module: nn.Module, inputs: object, outputs: object) -> None:
        if any(map(show, tensors_in(outputs))) and not any(map(show, tensors_in(inputs))):
            found.append(module)

    with ExitStack() as hooks:
        for module in row_loss.model.modules():
            hooks.enter_context(module.register_forward_hook(look))
        row_loss.losses(_three_rows(row_loss, example_batch))
    return found[0] if found else None


def _drawing(row_loss: RowLoss, example_batch: Batch) -> Layer:
    generators, drawn = Generators(row_loss.device), list[Tensor]()

    def is_first_after_a_draw(values: Tensor) -> bool:
        if not drawn and generators.moved():
            drawn.append(values)
        return any(values is each for each in drawn)

    return _first_to(is_first_after_a_draw, row_loss, example_batch)


def _casting(row_loss: RowLoss, example_batch: Batch) -> Layer:
    seen = record(row_loss, _three_rows(row_loss, example_batch))
    return next(x.layer for x in seen.calls if any(seen.values[n].coarse for n in x.outputs))


def _branching(row_loss: RowLoss, example_batch: Batch) -> Layer:
    calls = record(row_loss, _three_rows(row_loss, example_batch)).calls
    return next(call.layer for call in calls if name_of(call.signature.function) in READS)


def _without_gradient(row_loss: RowLoss, example_batch: Batch) -> Layer:
    rows = torch.arange(1, 4) % count_rows(example_batch)
    _, gradients = mean_gradient(row_loss, example_batch, rows, None)
    useless = (name for name, x in gradients.items() if not (x.any() and x.isfinite().all()))
    return _owner(row_loss.model, next(useless))


_SEARCHES: dict[str, Callable[[RowLoss, Batch], Layer]] = {
    "written in Python": lambda *given: _first_to(python_backward, *given),
    "not finite": lambda *given: _first_to(lambda x: not x.isfinite().all(), *given),
    "draws random numbers": _drawing,
    "half precision": _casting,
    "branches on the whole batch": _branching,
    "gradient; pass": _without_gradient,
}
