"""Which private trainings a model's weights have been through.

There are two records, since each misses what the other sees. This process keeps a hash of each
trained tensor, which finds its values in any model. Each module also keeps a tag, which outlasts
changes to the values, and goes along in a deep copy or a pickle. A model from
`from_pretrained` has neither, but its config has the trainings of the release that it came from.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dplib.errors import InputError
from dplib.privacy.statement import Statement
from dplib.release.hub_config import trainings_in

# Each training's statement as JSON, oldest first, so that a pickled model opens without dplib.
_Lineage = tuple[str, ...]

_TAG = "_dplib_lineage"
_ANY_OTHER = b""  # in a tag, the key of all values whose hash it does not have
_NO_PRIVACY = "null"  # in a lineage, a training that had no statement
_HALVES = (torch.bfloat16, torch.float16)
_FEW = 4  # fewer values than this, in half precision, could be another tensor's by chance
_BY_VALUE: dict[bytes, _Lineage] = {}


class _Slot(NamedTuple):
    """A parameter or a buffer, where a module holds it."""

    module: nn.Module
    name: str

    @property
    def tensor(self) -> Tensor:
        held = self.module._parameters if self.is_parameter else self.module._buffers
        tensor = held[self.name]
        assert tensor is not None
        return tensor

    @property
    def is_parameter(self) -> bool:
        return self.name in self.module._parameters

    def lineage(self, key: bytes) -> _Lineage:
        """Look the values up first, so that weights that were put back cost what they did."""
        tag = _tags(self.module).get(self.name, {})
        return _BY_VALUE.get(key) or tag.get(key, tag.get(_ANY_OTHER, ()))

    def tag(self, lineage: _Lineage, before: Sequence[bytes] = ()) -> None:
        """Give the slot this lineage, except when it holds the values that it had `before`."""
        tags = _tags(self.module)
        was = dict.fromkeys(before, self.lineage(before[0])) if before else {}
        # New dicts, since a shallow copy of the module shares the old ones.
        tag = tags.get(self.name, {}) | was | {_ANY_OTHER: lineage}
        vars(self.module)[_TAG] = tags | {self.name: tag}


def lineage_of(model: nn.Module) -> list[Statement]:
    """Each training, taken alone, that any weight of the model is known to come from."""
    slots = _slots(model)
    found = [text for slot in slots for text in slot.lineage(_hash(slot.tensor))]
    held = {*slots}
    for module in model.modules():  # a parametrization or pruning renames a weight
        for name, tag in _tags(module).items():
            found += tag[_ANY_OTHER] if _Slot(module, name) not in held else ()
    if _NO_PRIVACY in found:
        raise InputError(
            "these weights were trained with `private=False`, so no epsilon can cover them; build "
            "a new model"
        )
    statements = [*map(Statement.model_validate_json, dict.fromkeys(found))]
    statements += trainings_in(map(vars, model.modules()))
    # A release may be written again with published metrics, under the same id.
    dearest = {each.id: each for each in sorted(statements, key=lambda each: each.epsilon)}
    return sorted(dearest.values(), key=lambda each: each.created)


def trained_tensors(model: nn.Module) -> set[Tensor]:
    """The parameters and buffers whose values are known to come from a training."""
    return {slot.tensor for slot in _slots(model) if slot.lineage(_hash(slot.tensor))}


@contextmanager
def training_of(model: nn.Module, statement: Statement | None) -> Iterator[Callable[[], None]]:
    """Tag the weights around a training. One that stops early counts in full.

    Without a `statement`, it has no privacy. It yields a function that notes the values so far.
    """
    lineage = _texts(statement) if statement else (_NO_PRIVACY,)
    before = {slot: _hashes(slot.tensor) for slot in _slots(model) if slot.is_parameter}
    for slot, keys in before.items():  # frozen ones too: an adapter may be merged into them
        slot.tag(lineage, keys)
    trained = {slot: slot.tensor for slot in before if slot.tensor.requires_grad}

    def note_values() -> None:
        for slot, tensor in trained.items():
            meanwhile = _tags(slot.module)[slot.name][_ANY_OTHER]  # another training may have begun
            _note_values(tensor, (*lineage, *meanwhile), before[slot])

    try:
        yield note_values
    finally:
        note_values()


@contextmanager
def loading_into(model: nn.Module, statement: Statement) -> Iterator[None]:
    """Tag the weights that a load changes. Those that stay as built are not the release's."""
    lineage = _texts(statement)
    before = {slot: _hashes(slot.tensor) for slot in _slots(model)}
    try:
        yield
    finally:  # a load that fails has still copied what fitted
        slots = {slot: before.get(slot, []) for slot in _slots(model)}  # a lazy one had no values
        changed = {slot for slot, keys in slots.items() if keys[:1] != [_hash(slot.tensor)]}
        for slot, keys in slots.items() if changed else ():
            slot.tag(lineage, keys)
        for slot in changed:
            _note_values(slot.tensor, lineage, slots[slot])
    if not changed and statement.id not in {each.id for each in lineage_of(model)}:
        note_loaded(model, statement)  # the weights had got there by another way


def note_loaded(model: nn.Module, statement: Statement) -> None:
    """Tag every weight of a model that holds a release, since any may have been trained."""
    lineage = _texts(statement)
    for slot in _slots(model):
        slot.tag(lineage)
        if slot.is_parameter:  # a buffer is mostly a table that every such model has
            _note_values(slot.tensor, lineage, [])


def _note_values(tensor: Tensor, lineage: _Lineage, before: list[bytes]) -> None:
    """Remember a tensor's hash, also in half precision, unless it had those values `before`."""
    for values in _forms(tensor):
        if not _is_commonplace(values) and (key := _hash(values)) not in before:
            _BY_VALUE[key] = tuple(dict.fromkeys((*_BY_VALUE.get(key, ()), *lineage)))


def _is_commonplace(tensor: Tensor) -> bool:
    """Whether a model that has nothing to do with this one could hold the same values."""
    values = tensor.detach().flatten()
    if len(values) < _FEW:
        return any(torch.equal(values.to(half).to(values.dtype), values) for half in _HALVES)
    return bool((values == values[0]).all() or values.isnan().all())


def _forms(tensor: Tensor) -> Iterator[Tensor]:
    yield tensor.detach()
    yield from (tensor.detach().to(half) for half in _HALVES)


def _hashes(tensor: Tensor) -> list[bytes]:
    return [*map(_hash, _forms(tensor))]


def _hash(tensor: Tensor) -> bytes:
    """Hash a tensor's values, whatever its dtype, shape or device."""
    return sha256(
        tensor.detach().to("cpu", torch.float32).flatten().contiguous().numpy().data
    ).digest()


def _slots(model: nn.Module) -> list[_Slot]:
    return [
        _Slot(module, name)
        for module in model.modules()
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and _has_values(tensor)
    ]


def _has_values(tensor: Tensor) -> bool:
    is_absent = nn.parameter.is_lazy(tensor) or tensor.is_meta
    return not is_absent and tensor.is_floating_point() and tensor.layout == torch.strided


def _tags(module: nn.Module) -> dict[str, dict[bytes, _Lineage]]:
    tags: dict[str, dict[bytes, _Lineage]] = vars(module).get(_TAG, {})
    return tags


def _texts(statement: Statement) -> _Lineage:
    return tuple(each.model_dump_json() for each in (*statement.unrelated, *statement.links()))
