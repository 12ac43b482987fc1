"""The secret randomness of a training: ChaCha20 and AES-256, under a key never saved.

Whoever can predict the noise can subtract it, and torch's CPU generator keeps only 32 bits of its
seed. So noise, sampling and the randomness inside a loss all come from here.

A large model takes a gigabyte of ChaCha20's stream each step, which is too much to make on the host
and copy. So a GPU computes the same words itself, but only after it has matched `cryptography` on
this machine. Where it cannot, the host makes them: slower, and no less secret.
"""

import hmac
import logging
import math
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray
from torch import Tensor

from dplib.privacy.transfers import grouped, to_device

logger = logging.getLogger(__name__)

UnitIds = NDArray[np.int64]

WORDS_PER_BLOCK = 8
_CPU_PIECE, _GPU_PIECE = 2**16, 2**24  # values noised at once: to stay in cache; to fill a GPU
_MERSENNE_WORDS = slice(3, 3 + 624)  # where torch's CPU generator keeps its state, in int64s


class SecretStream:
    """A tree of independent random streams. Each node is drawn from once, for one purpose.

    `key` is for tests, made-up rows and public data. A run with a known key has no guarantee, so
    `fit` takes none, and the pipeline never releases a `paired` training.
    """

    def __init__(self, key: bytes | None = None) -> None:
        self._key = secrets.token_bytes(32) if key is None else hmac.digest(key, b"", "sha256")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a SecretStream is never saved or copied: its noise would be used twice")

    def child(self, label: str | int) -> "SecretStream":
        """The stream for one step, tensor or purpose."""
        return SecretStream(self._key + repr(label).encode())

    def export_key(self) -> bytes:
        """Return this node's key, so that another process can draw in its place.

        The key reveals the node and all below it, and nothing of its parent or siblings.
        """
        return self._key

    @staticmethod
    def from_key(key: bytes) -> "SecretStream":
        """Rebuild the node that `export_key` was called on."""
        stream = SecretStream(b"")
        stream._key = key
        return stream

    def add_noise(self, tensor: Tensor, std: float) -> None:
        """Add N(0, std^2) to each entry of a contiguous tensor, in place."""
        _add_noise([(self._key, tensor)], std)

    def add_noise_by_name(self, tensors: Mapping[str, Tensor], std: float) -> None:
        """Do `child(name).add_noise` for each tensor, but on flat buffers that hold several.

        A tensor's noise depends on its name alone, so paired trainings of unlike models share it.
        """
        _add_noise([(self.child(name)._key, tensor) for name, tensor in tensors.items()], std)

    def unit_uniforms(self, unit_ids: UnitIds, count: int) -> Tensor:
        """(units, count) uniforms. A unit's row depends on its id, and on no other unit."""
        return _uniform(self._unit_words(unit_ids, count))

    def unit_coins(self, unit_ids: UnitIds, probability: float) -> NDArray[np.bool_]:
        """Whether each unit's first uniform is below `probability`, found without floats."""
        cells = self._unit_words(unit_ids, 1).numpy()[:, 0] & (2**52 - 1)
        return cells < math.ceil(probability * 2**52 - 0.5)

    @contextmanager
    def seeding_torch(self, device: torch.device) -> Iterator[None]:
        """Seed torch's global generators in secret, for dropout and for a loss's own draws."""
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            words = (self.unit_uniforms(np.zeros(1, np.int64), 628)[0] * 2**32).long()
            state = torch.Generator().manual_seed(0).get_state()
            state.view(torch.int64)[_MERSENNE_WORDS] = words[:624]
            torch.set_rng_state(state)
            if device.type == "cuda":
                _seed_philox(_gpu_generator(device), *words[624:].tolist())
            yield

    def _unit_words(self, unit_ids: UnitIds, count: int) -> Tensor:
        blocks = np.empty((len(unit_ids), math.ceil(count / 2), 2), dtype="<i8")
        blocks[..., 0] = unit_ids[:, None]
        blocks[..., 1] = np.arange(blocks.shape[1])
        # Counter mode by hand: each (id, counter) block is distinct, and is encrypted once.
        cipher = Cipher(algorithms.AES(self._key), modes.ECB()).encryptor()
        words = as_words(cipher.update(blocks.tobytes()))
        return words.view(len(unit_ids), 2 * blocks.shape[1])[:, :count]


@dataclass(frozen=True)
class UnitDraws:
    """The random choices inside the loss (windows, masks, diffusion noise) for one step's units.

    On one shared stream, removing a unit would shift every later unit's draws, and so move the
    clipped sum by many clip norms. Here each unit's draws are its own.
    """

    stream: SecretStream
    unit_ids: UnitIds

    def uniform(self, purpose: str, *shape: int) -> Tensor:
        """(units, *shape) float64 draws from the open interval (0, 1)."""
        draws = self.stream.child(purpose).unit_uniforms(self.unit_ids, math.prod(shape))
        return draws.reshape(len(self.unit_ids), *shape)

    def normal(self, purpose: str, *shape: int) -> Tensor:
        """(units, *shape) float64 standard normal draws."""
        return torch.special.ndtri(self.uniform(purpose, *shape))


class Run(NamedTuple):
    """`size` words of a key's stream, from word `first`, which is a multiple of WORDS_PER_BLOCK."""

    key: bytes
    first: int
    size: int


def _add_noise(keyed: list[tuple[bytes, Tensor]], std: float) -> None:
    for alike in grouped(keyed, lambda each: (each[1].device, each[1].dtype)):
        for runs, parts in _pieces(alike):
            flat = torch.cat(parts) if len(parts) > 1 else parts[0]
            # Summed in float64 and rounded once, so that rounding is post-processing.
            flat.copy_(_normal(chacha_words(runs, flat.device)).mul_(std).add_(flat))
            if len(parts) > 1:
                torch._foreach_copy_(parts, flat.split([run.size for run in runs]))


def _pieces(keyed: list[tuple[bytes, Tensor]]) -> Iterator[tuple[list[Run], list[Tensor]]]:
    """Cut large tensors up and put small ones together, each part with the words that it takes."""
    most = _CPU_PIECE if keyed[0][1].is_cpu else _GPU_PIECE
    runs: list[Run] = []
    parts: list[Tensor] = []
    room = most
    for key, tensor in keyed:
        for first in range(0, tensor.numel(), most):
            part = tensor.view(-1)[first : first + most]
            if part.numel() > room:
                yield runs, parts
                runs, parts, room = [], [], most
            runs.append(Run(key, first, part.numel()))
            parts.append(part)
            room -= part.numel()
    if runs:
        yield runs, parts


def _gpu_generator(device: torch.device) -> torch.Generator:
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


def _seed_philox(generator: torch.Generator, *words: int) -> None:
    """Its seed has only 64 bits, so its offset, a multiple of 4, is drawn in secret too."""
    generator.manual_seed(words[0] << 32 | words[1])
    generator.set_offset((words[2] << 32 | words[3]) >> 4 << 2)


def _normal(words: Tensor) -> Tensor:
    """The sign from one bit and the size from 63, so that the tails reach 9.1 deviations."""
    tail = (words & (2**63 - 1)).double().add_(0.5).mul_(2.0**-64)
    return torch.special.ndtri(tail).copysign_(words)


def _uniform(words: Tensor) -> Tensor:
    """The midpoints of 2^52 equal cells of (0, 1): symmetric, and never 0 or 1."""
    return (words & (2**52 - 1)).double().add_(0.5).mul_(2.0**-52)


# One word for each thread. That computes each block eight times, and keeps the kernel elementwise.
KERNEL = """
template <typename T> T chacha20_word(T index, T key0, T key1, T key2, T key3) {
    typedef unsigned int u32;
    typedef unsigned long long u64;
    const u64 inputs[8] = {0x3320646e61707865ULL, 0x6b20657479622d32ULL,
        (u64)key0, (u64)key1, (u64)key2, (u64)key3, (u64)index / 8, 0};
    u32 x[16];
    #pragma unroll
    for (int i = 0; i < 16; i++) x[i] = (u32)(inputs[i / 2] >> (32 * (i % 2)));
    for (int twice = 0; twice < 10; twice++) {
        #pragma unroll
        for (int quarter = 0; quarter < 8; quarter++) {
            const int a = quarter % 4, slant = quarter / 4;
            const int b = 4 + (a + slant) % 4, c = 8 + (a + 2 * slant) % 4;
            const int d = 12 + (a + 3 * slant) % 4;
            x[a] += x[b]; x[d] ^= x[a]; x[d] = (x[d] << 16) | (x[d] >> 16);
            x[c] += x[d]; x[b] ^= x[c]; x[b] = (x[b] << 12) | (x[b] >> 20);
            x[a] += x[b]; x[d] ^= x[a]; x[d] = (x[d] << 8) | (x[d] >> 24);
            x[c] += x[d]; x[b] ^= x[c]; x[b] = (x[b] << 7) | (x[b] >> 25);
        }
    }
    u64 word = 0;
    #pragma unroll
    for (int i = 0; i < 8; i++) {
        const u32 low = x[2 * i] + (u32)inputs[i], high = x[2 * i + 1] + (u32)(inputs[i] >> 32);
        if (i == (int)(index % 8)) word = ((u64)high << 32) | low;
    }
    return (T)word;
}
"""


def chacha_words(runs: Sequence[Run], device: torch.device) -> Tensor:
    """The int64 words of the runs, end to end."""
    if kernel := checked_kernel(device):
        return _on_device(kernel, runs, device)
    return to_device(_on_host(runs), device)


def _on_host(runs: Sequence[Run]) -> Tensor:
    streams = []
    for key, first, size in runs:
        counter = (first // WORDS_PER_BLOCK).to_bytes(16, "little")
        cipher = Cipher(algorithms.ChaCha20(key, counter), mode=None).encryptor()
        streams.append(cipher.update(bytes(8 * size)))
    return as_words(b"".join(streams))


def as_words(data: bytes) -> Tensor:
    """Bytes as little-endian int64s."""
    return torch.from_numpy(np.frombuffer(data, dtype="<i8").copy())


@cache
def checked_kernel(device: torch.device) -> Callable[..., Tensor] | None:
    """The compiled kernel, if the device is a GPU and it gives the host's words for random keys."""
    if device.type != "cuda":
        return None
    spans = [(0, 5), (2**33, 2**16 + 3), (8, 16)]
    runs = [Run(secrets.token_bytes(32), first, size) for first, size in spans]
    try:
        from torch.cuda.jiterator import _create_jit_fn  # which a later torch may not have

        kernel = _create_jit_fn(KERNEL)
        if torch.equal(_on_device(kernel, runs, device).cpu(), _on_host(runs)):
            return kernel
        reason = "its words differ"
    except (ImportError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
    logger.warning("Making the noise on the host, since the GPU's kernel failed: %s.", reason)
    return None


def _on_device(kernel: Callable[..., Tensor], runs: Sequence[Run], device: torch.device) -> Tensor:
    """Call the kernel once, on whole blocks, each of which looks up the key of its run."""
    keys, firsts, sizes = zip(*runs, strict=True)
    blocks = -(-np.array(sizes) // WORDS_PER_BLOCK)
    ends = blocks.cumsum()
    starts = (ends - blocks) * WORDS_PER_BLOCK  # of each run, among the words that are made
    key_words = as_words(b"".join(keys)).view(-1, 4).numpy()
    columns = np.vstack([ends, firsts - starts, key_words.T])
    table = to_device(torch.from_numpy(columns).contiguous(), device)

    places = torch.arange(ends[-1] * WORDS_PER_BLOCK, device=device).view(-1, WORDS_PER_BLOCK)
    run_of_block = torch.bucketize(torch.arange(ends[-1], device=device), table[0], right=True)
    shift, *key = table[1:].index_select(1, run_of_block)[:, :, None].unbind()
    words = kernel(places.add_(shift), *key).reshape(-1)
    parts = [words[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    return torch.cat(parts) if len(parts) > 1 else parts[0]
