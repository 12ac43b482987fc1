"""Run a test's function in a process of its own, where `device: auto` means a second device.

The function must be at the top level of its module. It gets the device as its first argument, and
returns plain values or CPU tensors for the test to assert on.
"""

import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor

import torch

_GPUS = "DPLIB_TEST_GPUS"  # what CUDA_VISIBLE_DEVICES was


def hide_gpus():
    """Make `auto` mean the CPU in all but `DeviceProcess`, so that tests pass on any machine."""
    os.environ.setdefault(_GPUS, os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _show_gpus(kind):
    if kind == "cuda" and _GPUS in os.environ:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ[_GPUS]
        if os.environ[_GPUS] == "all":
            del os.environ["CUDA_VISIBLE_DEVICES"]


class DeviceProcess:
    """One process for all calls, since it takes seconds to start. `kind` is "sim" or "cuda"."""

    def __init__(self, kind):
        self._kind, self._pool = kind, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def has_device(self):
        return torch.backends.cuda.is_built() and self._submit(torch.cuda.is_available)

    def call(self, function, *args, **kwargs):
        # Plain pickle copies tensors, where multiprocessing's would share their memory.
        request = pickle.dumps((function, args, kwargs))
        try:
            return pickle.loads(self._submit(_call, self._kind, request))
        except Exception:
            if self._kind == "cuda":  # a device-side assert would fail every later test
                self._stop()
            raise

    def _submit(self, function, *args):
        context = multiprocessing.get_context("spawn")
        self._pool = self._pool or ProcessPoolExecutor(1, context, _show_gpus, (self._kind,))
        return self._pool.submit(function, *args).result()

    def _stop(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def _call(kind, request):
    device = torch.device("cuda", 0)
    if kind == "sim":
        from tests.support import simulated_device

        device = simulated_device.install()
        simulated_device.recover()
    function, args, kwargs = pickle.loads(request)
    return pickle.dumps(function(device, *args, **kwargs))
