"""A pool of real processes that tests reuse across layouts, since each would take seconds to import Megatron."""

import atexit
import faulthandler
import gc
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "distrl.runtime.engine.megatron.engine", "tests.support.engines"])
# Megatron's adaptation to a CPU lasts as long as its process, and so does a simulated GPU.
_workers = {"cpu": [], "cuda": [], "simulated": []}
gpu = None  # inside a rank, its simulated GPU


def device():
    """Inside a rank, the device that it should use."""
    if gpu:
        return torch.device("cuda", 0)
    return torch.device("cuda", dist.get_rank()) if dist.get_backend() == "nccl" else torch.device("cpu")


def run_ranks(world, function, *args, timeout=120, simulated=False, on_cpu=False):
    """Calls a module-level function on every rank of a new torch world, on GPUs if there are enough."""
    kind = "simulated" if simulated else "cuda" if torch.cuda.device_count() >= world and not on_cpu else "cpu"
    workers = _workers[kind]
    while len(workers) < world:
        ours, theirs = _context.Pipe()
        # Importing Megatron asks for CUDA, which a fork of that process could not use.
        process = (multiprocessing.get_context("spawn") if kind == "cuda" else _context).Process(
            target=_serve, args=(theirs,)
        )
        process.start()
        theirs.close()
        workers.append((process, ours))
        # Registered after multiprocessing's own handler, which would wait for the ranks, so it runs before that.
        atexit.register(process.kill)
    try:
        with tempfile.TemporaryDirectory() as folder:
            pipes = [pipe for _, pipe in workers[:world]]
            for rank, pipe in enumerate(pipes):
                pipe.send_bytes(pickle.dumps((kind, folder, timeout, rank, world, function, args)))
            return _collect(pipes, Path(folder), time.monotonic() + timeout + 1)
    except BaseException:
        # The other ranks may be stuck in a collective.
        while workers:
            process, _ = workers.pop()
            process.kill()
            process.join()
        raise


def _collect(pipes, folder, deadline):
    results = {}
    while missing := [pipe for pipe in pipes if pipe not in results]:
        ready = wait(missing, max(deadline - time.monotonic(), 0))
        if not ready:
            stacks = "\n".join(f"{path.stem}: {path.read_text()}" for path in sorted(folder.glob("*.stack")))
            raise TimeoutError(f"ranks {[pipes.index(pipe) for pipe in missing]} did not finish\n{stacks}")
        for pipe in ready:
            try:
                failure, results[pipe] = pickle.loads(pipe.recv_bytes())
            except EOFError:
                failure = "its process died"
            if failure:
                raise RuntimeError(f"rank {pipes.index(pipe)} failed:\n{failure}")
    return [results[pipe] for pipe in pipes]


def _serve(pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    faulthandler.enable()
    torch.set_num_threads(1)
    # Collections would otherwise walk, and so copy, everything that the parent imported.
    gc.freeze()
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            return
        try:
            reply = pickle.dumps((None, _call(*pickle.loads(message))))
        except BaseException:
            reply = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(reply)


def _call(kind, folder, timeout, rank, world, function, args):
    global gpu
    if kind == "simulated" and not gpu:
        from distrl.compiler.plan.devices import DEVICES
        from distrl.runtime.rehearsal.device import compat, values

        gpu = compat.simulate(DEVICES["h100"], all_values=True)
        values.FLASH_DTYPES.add(torch.float32)  # so that results can be held to a tight tolerance
    if kind == "cuda":
        torch.cuda.set_device(rank)
    with open(f"{folder}/{rank}.stack", "w") as stack:
        faulthandler.dump_traceback_later(timeout * 0.9, file=stack)
        backend = "nccl" if kind == "cuda" else "gloo"
        dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=world)
        result = function(*args)
        dist.barrier()
        dist.destroy_process_group()
        faulthandler.cancel_dump_traceback_later()
    gc.collect()
    return result
