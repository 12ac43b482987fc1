"""Two lasting processes, set up as torchrun would, that run whatever they are sent."""

import multiprocessing
import os
import socket
import traceback
from contextlib import contextmanager

import torch
import torch.distributed as dist

PRELOADED = ["tests.support.stages", "tasks.train", "opacus", "torch._dynamo"]
PRELOADED += ["transformers.models.gpt2.modeling_gpt2"]


def serve(rank, port, pipe):
    torch.set_num_threads(1)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    place |= {"TORCHELASTIC_RUN_ID": "tests", "TORCHELASTIC_USE_AGENT_STORE": True}
    os.environ.update({name: str(value) for name, value in place.items()})
    while work := pipe.recv():
        try:
            pipe.send(work())
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send(error)


@contextmanager
def pair_of_processes():
    """Gives a function that has both do `work`, and returns what each returned or raised."""
    listener = socket.create_server(("127.0.0.1", 0))
    store = dist.TCPStore(
        *listener.getsockname(), is_master=True, master_listen_fd=listener.detach()
    )
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    ours, theirs = zip(context.Pipe(), context.Pipe(), strict=True)
    ranks = [context.Process(target=serve, args=(n, store.port, theirs[n])) for n in (0, 1)]

    def both(work):
        for pipe in ours:
            pipe.send(work)
        assert all(pipe.poll(300) for pipe in ours), "a process hangs"
        return [pipe.recv() for pipe in ours]

    for each in ranks:
        each.start()
    try:
        yield both
    finally:
        for each in ranks:
            each.kill()
            each.join()
