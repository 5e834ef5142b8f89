"""The last rank works slowly or hangs, while the others wait for it in a collective."""

import time
from pathlib import Path

import torch.distributed as dist

from distrl.runtime import Worker, progress


def spin():
    while True:
        time.sleep(0)


def work(how, seconds, file=None):
    if dist.get_rank() == dist.get_world_size() - 1:
        if how == "spin":
            spin()
        for _ in range(5 * seconds):
            time.sleep(0.2)
            if how == "download":
                Path(file).write_bytes(bytes(2**17))
            else:
                progress.advance()
    dist.barrier()


class Slow(Worker):
    def __init__(self):
        if not dist.is_initialized():
            dist.init_process_group("gloo")

    def work(self, how, seconds, file=None, after=None):
        work(how, seconds, file)


if __name__ == "__main__":
    from distrl.runtime.executor.watchdog import watching

    dist.init_process_group("gloo")
    with watching(2):
        work("advance", 4)
        if dist.get_rank() == 0:
            print("the long call ended", flush=True)
        work("spin", 0)
