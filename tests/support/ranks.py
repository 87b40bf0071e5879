"""Runs a test's body on every rank of a real process group, over loopback.

    @on_ranks
    @pytest.mark.parametrize("dtype", [F32, BF16])
    def test_sums(rank, dtype):
        ones = torch.ones(3, dtype=dtype, device=rank.device)
        torch.distributed.all_reduce(ones)
        assert ones[0] == rank.size

The processes start once and serve every test. The body travels to them with its arguments and the
helpers of its module. All ranks start from the same random seed, so each can draw the whole batch,
work out what one process would get, and compare that with what it gets from its share.
"""

import functools
import gc
import inspect
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import uuid
from datetime import timedelta
from multiprocessing.connection import wait
from typing import NamedTuple

import cloudpickle
import pytest
import torch
import torch.distributed as dist

HAS_GPU = torch.cuda.is_available()
TIMEOUT = timedelta(seconds=120)  # for one collective; a peer may be compiling kernels
GRACE_SECONDS = 2  # for the other ranks to finish once one has failed


class World(NamedTuple):
    size: int
    device: str = "cpu"
    transport: str = "gloo"
    kernels: bool = False

    def __str__(self):
        place = "interpreter" if self.kernels and self.device == "cpu" else self.device
        return f"{self.transport}{self.size}-{place}"


TWO, THREE = World(2), World(3)
SHARED_GPU = [World(2, "cuda:0", kernels=True)] if HAS_GPU else []
NCCL = [World(1, "cuda:0", "nccl", kernels=True)] if HAS_GPU else []
EVERY_WORLD = [TWO, THREE, *SHARED_GPU, *NCCL]
PAIRS = [TWO, *SHARED_GPU]
KERNEL_PAIRS = SHARED_GPU or [World(2, kernels=True)]


class Rank(NamedTuple):
    """What the body of a test knows about the process that runs it."""

    index: int
    size: int
    device: torch.device

    def share(self, batch):
        """This rank's equal part of a batch."""
        return batch.tensor_split(self.size)[self.index]

    def gather(self, value):
        """Every rank's value, in order."""
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def die(self):
        """End this process without a word to its peers. The test goes on there."""
        os._exit(_PLANNED_DEATH)


def on_ranks(body=None, *, worlds=EVERY_WORLD):
    """Make a test of `body(rank, ...)` for each world. Other arguments come from pytest."""
    if body is None:
        return functools.partial(on_ranks, worlds=worlds)

    @functools.wraps(body)
    def test(world, **arguments):
        __tracebackhide__ = True
        run(world, body, **arguments)

    rank, *others = inspect.signature(body).parameters.values()
    test.__signature__ = inspect.Signature([rank.replace(name="world"), *others])
    # The scope makes pytest run a module's tests world by world, which saves regrouping.
    return pytest.mark.parametrize("world", worlds, ids=str, scope="module")(test)


def run(world, body, **arguments):
    """Call `body(rank, **arguments)` on every rank, and return the results in order."""
    __tracebackhide__ = True
    cloudpickle.register_pickle_by_value(sys.modules[body.__module__])
    return _pool(world.transport).run(world, cloudpickle.dumps((body, arguments)))


_PLANNED_DEATH = 86


class _Skipped(NamedTuple):
    reason: str


class _Pool:
    def __init__(self):
        self.context = multiprocessing.get_context("forkserver")
        # Optimizers import dynamo, slowly. Where it might start CUDA, that must follow the fork.
        self.context.set_forkserver_preload(["torch", "pytest"] + ["torch._dynamo"] * (not HAS_GPU))
        self.folder = tempfile.TemporaryDirectory(prefix="apexjit-ranks-")
        self.workers = {}
        self.size = self.store = None

    def run(self, world, job):
        __tracebackhide__ = True
        if world.size != self.size:
            self.size, self.store = world.size, f"{self.folder.name}/{uuid.uuid4().hex}"
        pending = {self._connect(index): index for index in range(world.size)}
        for pipe, index in pending.items():
            pipe.send((world, index, self.store, job))
        results, failures, deadline = [None] * world.size, [], None
        try:
            while pending and (ready := wait(pending, deadline and deadline - time.monotonic())):
                for pipe in ready:
                    index = pending.pop(pipe)
                    failure, results[index] = self._receive(index)
                    if failure:
                        failures.append(f"--- rank {index} ---\n{failure}")
                        deadline = deadline or time.monotonic() + GRACE_SECONDS
        finally:
            for index in pending.values():
                self._stop(index)
        if failures:
            self.size = None
            pytest.fail("\n".join(failures), pytrace=False)
        if isinstance(results[0], _Skipped):
            pytest.skip(results[0].reason)
        return results

    def _connect(self, index):
        if index not in self.workers:
            ours, theirs = self.context.Pipe()
            process = self.context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self.workers[index] = process, ours
        return self.workers[index][1]

    def _receive(self, index):
        process, pipe = self.workers[index]
        try:
            return cloudpickle.loads(pipe.recv_bytes())
        except EOFError:
            process.join()
            self._stop(index)
            planned = process.exitcode == _PLANNED_DEATH
            return None if planned else f"exited with status {process.exitcode}", None

    def _stop(self, index):
        process, pipe = self.workers.pop(index)
        process.kill()
        process.join()
        pipe.close()
        self.size = None


@functools.cache
def _pool(transport):
    return _Pool()


def _serve(pipe):
    from apexjit.runtime import forced_backend

    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    gc.freeze()
    joined = None
    while True:
        try:
            world, index, store, job = pipe.recv()
        except EOFError:
            return
        try:
            if store != joined:
                _join(world, index, store)
                joined = store
            body, arguments = cloudpickle.loads(job)
            torch.manual_seed(0)
            with forced_backend("triton" if world.kernels else "auto"):
                result = body(Rank(index, world.size, torch.device(world.device)), **arguments)
            reply = cloudpickle.dumps((None, result))
        except pytest.skip.Exception as skip:
            reply = cloudpickle.dumps((None, _Skipped(skip.msg)))
        except BaseException:
            reply = cloudpickle.dumps((traceback.format_exc(), None))
        if amp := sys.modules.get("apex.amp"):
            amp._amp_state.reset()
        pipe.send_bytes(reply)


def _join(world, index, store):
    if dist.is_initialized():
        dist.destroy_process_group()
    if hasattr(sys.modules.get("torch.distributed.tensor"), "DTensor"):
        from torch.distributed.tensor import debug

        # Or DTensor would hand out an equal mesh of the destroyed group.
        getattr(debug, "_clear_sharding_prop_cache", lambda: None)()
    dist.init_process_group(
        world.transport, f"file://{store}", TIMEOUT, world_size=world.size, rank=index
    )
