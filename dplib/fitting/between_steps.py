"""Refuses what the caller's own code must not do to a model between the private steps."""

from collections.abc import Mapping

from torch import Tensor, nn

from dplib.errors import InputError
from dplib.privacy.clipping.bound.spectral import singular_vectors
from dplib.release.pretrained import merged_layers


class ModelWatch:
    """Remembers a model's buffers, and which of its weights are trained."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._trainable = model, _trainable(model)
        self._merged = merged_layers(model)
        self._buffers = {name: each.clone() for name, each in self.buffers().items()}

    def buffers(self) -> dict[str, Tensor]:
        """The buffers that a release holds."""
        state = self._model.state_dict(keep_vars=True)
        held = {*map(id, state.values())}  # a wrapper's hook may give a buffer another name there
        named = self._model.named_buffers()
        return {name: each for name, each in named if name in state or id(each) in held}

    def keep_buffers(self, values: Mapping[str, Tensor]) -> None:
        """Give the buffers these values, which `check` then expects."""
        for name, buffer in self.buffers().items():
            if name in self._buffers:
                self._buffers[name].copy_(values[name])
                _put(buffer, self._buffers[name])

    def check(self, has_steps_left: bool) -> None:
        """Refuse a model that the caller has changed, other than by moving its weights."""
        self._check_buffers()
        if merged_layers(self._model) - self._merged:
            raise InputError(
                "an adapter is merged into its base, and whoever opened the release would apply it "
                "twice; call `unmerge_adapter()` or, after the last step, `merge_and_unload()`"
            )
        if has_steps_left:
            self._check_trainable()

    def _check_buffers(self) -> None:
        """Refuse buffers that the caller's own passes have changed, and put them back."""
        iterated = singular_vectors(self._model)  # by the private steps, from the weights alone
        now = {name: each for name, each in self.buffers().items() if name not in iterated}
        kept = self._buffers
        if changed := [name for name in now if name in kept and not _holds(now[name], kept[name])]:
            for name in changed:
                _put(now[name], kept[name])
            raise InputError(
                f"the buffer {changed[0]!r} changed between the private steps, where it could take "
                "in rows without noise, so it was put back; keep its layer in `eval()` mode"
            )
        for name in now.keys() - kept.keys():  # wrapping or unwrapping a layer renames its buffers
            if not any(_holds(now[name], each) for each in kept.values()):
                raise InputError(
                    f"the buffer {name!r} was added during the training, and could hold rows "
                    "without noise; remove it, and add it once the release is saved"
                )

    def _check_trainable(self) -> None:
        """Refuse another step of other weights than those that were checked and are clipped."""
        if [*map(id, _trainable(self._model))] != [*map(id, self._trainable)]:
            raise InputError(
                "weights were frozen, unfrozen or replaced during the training; undo that. To hold "
                "some still for a while, give them a learning rate of 0, or train in two stages, "
                "whose epsilons add up"
            )


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [each for each in model.parameters() if each.requires_grad]


def _holds(buffer: Tensor, values: Tensor) -> bool:
    """The model may have been cast or moved since."""
    if buffer.shape != values.shape or buffer.is_floating_point() != values.is_floating_point():
        return False
    return bool(buffer.isclose(values.to(buffer), 0, 0, equal_nan=True).all())


def _put(buffer: Tensor, values: Tensor) -> None:
    if buffer.shape == values.shape:
        buffer.copy_(values)
    else:
        buffer.data = values.to(buffer, copy=True)
