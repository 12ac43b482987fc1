"""NCCL needs two GPUs, so a stand-in for it records how a training opens and closes it."""

from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from dplib.training.distributed import process_group


@pytest.mark.parametrize(("rank", "patience"), [(0, timedelta(hours=1)), (1, timedelta(days=1))])
def test_nccl_is_shut_down_only_after_every_gpu_has_finished(monkeypatch, rank, patience):
    calls, store = Mock(), dist.HashStore()
    monkeypatch.setattr(dist, "ProcessGroupNCCL", calls.nccl, raising=False)
    monkeypatch.setattr(dist, "ProcessGroupGloo", calls.gloo)
    monkeypatch.setattr(torch.cuda, "synchronize", calls.synchronize)
    monkeypatch.setattr(process_group, "_torchrun_store", lambda: store)
    monkeypatch.setattr(process_group.ProcessGroup, "_meet", lambda group: None)
    for name, value in {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": 2, "RANK": rank}.items():
        monkeypatch.setenv(name, str(value))

    with process_group.init_distributed() as group:
        group._call("cuda", "broadcast")

    order = ["nccl().broadcast", "synchronize", "gloo().barrier().wait", "nccl().shutdown"]
    assert [name for name, *_ in calls.mock_calls if name in order] == order
    assert calls.nccl.call_args.args[-1]._timeout == patience
