"""Runs the two sides of a split role on the pool of test ranks."""

import json
from contextlib import closing, contextmanager

import torch.distributed as dist

from distrl.runtime.edge.ends import EdgeEngine
from distrl.runtime.edge.middle import CloudEngine
from tests.support import ranks

KEY = b"the key of a test"


def run_sides(role, function, *args, **options):
    """Calls `function(side, *args)` on every rank, each side a torch world. Gives the edge's results."""
    world = role.parallel.world + role.edge.parallel.world
    return ranks.run_ranks(world, _in_own_world, role, function, args, **options)[role.parallel.world :]


class Side:
    def __init__(self, is_edge, store, device, cloud_ranks):
        self.is_edge, self._store, self._device, self._cloud_ranks = is_edge, store, device, cloud_ranks
        self._links = 0

    @contextmanager
    def engine(self, role, model, via=lambda address: address):
        """Connected to the other side. `via` gives the address that the edge dials in place of a door's."""
        self._links += 1
        names = [f"doors/{self._links}/{rank}" for rank in range(self._cloud_ranks)]
        with closing((EdgeEngine if self.is_edge else CloudEngine)(role, model, 0, self._device)) as engine:
            if self.is_edge:
                doors = [door for name in names for door in json.loads(self._store.get(name))]
                engine.connect({tuple(end): via(tuple(address)) for end, address in doors}, KEY)
            else:
                self._store.set(names[dist.get_rank()], json.dumps(list(engine.listen("127.0.0.1", KEY).items())))
                engine.accept()
            yield engine


def _in_own_world(role, function, args):
    device, backend, cloud = ranks.device(), dist.get_backend(), role.parallel.world
    store = dist.distributed_c10d._get_default_store()
    is_edge = dist.get_rank() >= cloud
    rank, size = (dist.get_rank() - cloud, role.edge.parallel.world) if is_edge else (dist.get_rank(), cloud)
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group(backend, store=dist.PrefixStore(f"side {is_edge}", store), rank=rank, world_size=size)
    return function(Side(is_edge, store, device, cloud), *args)
