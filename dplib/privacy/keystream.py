"""The ChaCha20 key stream as 64-bit words, made on the device that needs it.

A large model takes a gigabyte of stream each step, which is too much to make on the host and copy.
So a GPU computes the same words itself, but only after it has matched `cryptography` on this
machine. Where it cannot, the host makes them: slower, and no less secret.
"""

import logging
import secrets
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from torch import Tensor

logger = logging.getLogger(__name__)

WORDS_PER_BLOCK = 8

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


def words(key: bytes, first: int, count: int, device: torch.device) -> Tensor:
    """`count` int64 words of the stream from word `first`, a multiple of WORDS_PER_BLOCK."""
    if device.type == "cuda" and (kernel := checked_kernel(device)):
        return _on_device(kernel, key, first, count, device)
    counter = (first // WORDS_PER_BLOCK).to_bytes(16, "little")
    cipher = Cipher(algorithms.ChaCha20(key, counter), mode=None).encryptor()
    return as_words(cipher.update(bytes(8 * count))).to(device)


def as_words(data: bytes) -> Tensor:
    """Bytes as little-endian int64s."""
    return torch.from_numpy(np.frombuffer(data, dtype="<i8").copy())


@cache
def checked_kernel(device: torch.device) -> Callable[..., Tensor] | None:
    """The compiled kernel, if it gives the host's words under a random key."""
    key, first, count = secrets.token_bytes(32), 2**33, 2**16 + 3
    try:
        from torch.cuda.jiterator import _create_jit_fn  # which a later torch may not have

        kernel = _create_jit_fn(KERNEL)
        made = _on_device(kernel, key, first, count, device).cpu()
        if torch.equal(made, words(key, first, count, torch.device("cpu"))):
            return kernel
        reason = "its words differ"
    except (ImportError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
    logger.warning("Making the noise on the host, since the GPU's kernel failed: %s.", reason)
    return None


def _on_device(
    kernel: Callable[..., Tensor], key: bytes, first: int, count: int, device: torch.device
) -> Tensor:
    indices = torch.arange(first, first + count, device=device)
    return kernel(indices, *as_words(key).to(device, non_blocking=True).split(1))
