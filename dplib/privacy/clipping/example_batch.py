"""Made-up rows, so that private ones never choose how gradients are computed."""

import torch
from torch import Tensor

from dplib.privacy.clipping.objective import Batch, count_rows
from dplib.privacy.clipping.ragged import Ragged, check_ragged, is_padding

ROWS = 3


def stand_in_like(batch: Batch, ragged: Ragged | None = None) -> Batch:
    """Rows with the batch's keys, trailing shapes and dtypes. Its values and length are not used.

    Floats lie in (0, 1) and integers are 0 or 1, which suits most inputs: token ids, class labels,
    masks, probabilities and counts. `ragged` keys get three lengths, and zeros past them.
    """
    count_rows(batch)
    ragged = ragged or {}
    check_ragged(batch, ragged)
    generator = torch.Generator().manual_seed(0)
    made_up = {
        key: _made_up((ROWS, *values.shape[1:]), values.dtype, generator)
        for key, values in batch.items()
    }
    for key, length in ragged.items():
        width = min(batch[each].shape[1] for each in ragged if ragged[each] == length)
        # A loss may read past a row's end only where the row is very short.
        lengths = [width, 2 if width > 3 else 1, max(width - 1, 1)]
        made_up[length] = torch.tensor(lengths, dtype=batch[length].dtype)
        made_up[key][is_padding(made_up[key], made_up[length])] = 0
    return made_up


def _made_up(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    uniform = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
    if dtype.is_floating_point or dtype.is_complex:
        return (0.05 + 0.9 * uniform).to(dtype)
    bits = (uniform < 0.5).reshape(ROWS, -1)
    bits[0] = True  # as a mask, one row has no padding
    bits[:, :2] = True  # every row keeps something, also after a shift by one
    bits[1, -1:] = False  # and one row is padded
    return bits.reshape(shape).to(dtype)
