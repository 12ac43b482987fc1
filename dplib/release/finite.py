"""Whether stored weights are finite. It reads their bits, so that `verify` needs no torch."""

import numpy as np
import safetensors

from dplib.errors import InputError

# For each dtype, the integer of its size, the bits that only NaN and infinity all have, and -inf.
_BITS = {
    "F64": ("<u8", 0x7FF << 52, 0xFFF << 52),
    "F32": ("<u4", 0x7F80_0000, 0xFF80_0000),
    "C64": ("<u4", 0x7F80_0000, 0xFF80_0000),
    "BF16": ("<u2", 0x7F80, 0xFF80),
    "F16": ("<u2", 0x7C00, 0xFC00),
    "F8_E5M2": ("u1", 0x7C, 0xFC),
    "F8_E4M3": ("u1", 0x7F, 0),  # which has no infinity
}


def not_finite(weights: bytes) -> list[str]:
    """The names of the tensors with NaN or infinity, but for masks, which are 0 and -inf."""
    try:
        tensors = safetensors.deserialize(weights)
    except safetensors.SafetensorError:
        raise InputError("the weights are not a safetensors file; get the release again") from None
    names = []
    for name, tensor in tensors:
        if tensor["dtype"] not in _BITS:
            continue
        integer, exponent, masked = _BITS[tensor["dtype"]]
        bits = np.frombuffer(tensor["data"], integer)
        if ((bits & exponent) == exponent).any():
            zeros = (bits << 1) == 0  # of either sign
            if not (zeros.any() and (zeros | (bits == masked)).all()):
                names.append(name)
    return sorted(names)
