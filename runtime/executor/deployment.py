"""A plan's roles, alive on their processes."""

import uuid
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from distrl.compiler.plan.calls import Call, Sync
from distrl.compiler.plan.experiment import site_beside
from distrl.compiler.plan.graph import parked_after, role_of
from distrl.compiler.plan.placement import Part
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import ModelRole, RewardRole, WorkerRole
from distrl.runtime.errors import InputError
from distrl.runtime.executor.backend import Backend, Confinement, Future, Group, WorkerSpec, result_of
from distrl.runtime.executor.cpu_workers import CpuWorkers
from distrl.runtime.executor.edges import SplitRole, folders_of

# Named as text, so that the driver does not import Megatron.
_WORKERS = {
    "policy": "distrl.runtime.roles.trainer:TrainerWorker",
    "critic": "distrl.runtime.roles.trainer:TrainerWorker",
    "reference": "distrl.runtime.roles.reference:ReferenceWorker",
    "generator": "distrl.runtime.roles.native_generator:NativeGeneratorWorker",
    "reward_model": "distrl.runtime.roles.reward_model:RewardModelWorker",
}
_TRANSFORMERS = "distrl.runtime.roles.transformers_generator:TransformersGeneratorWorker"
_VLLM = "distrl.runtime.roles.vllm_generator:VllmGeneratorWorker"
_CLOUD = "distrl.runtime.roles.edge:CloudWorker"
_EDGE = "distrl.runtime.roles.edge:EdgeWorker"
_ROW_METHODS = ("infer", "train", "generate", "score", "prefetch", "await_weights")


class Deployment:
    def __init__(self, plan: Plan, backend: Backend) -> None:
        self.plan, self.backend = plan, backend
        self.cpu_workers = CpuWorkers(plan, backend)
        self.groups: dict[str, Group] = {}  # by the name of a worker role, or of a model role's part
        self.splits: dict[str, SplitRole] = {}
        self._helpers: list[Group] = []

    def start_roles(self) -> None:
        # Generators come last, since one may use its policy's tensors.
        for name, role in sorted(self.plan.roles.items(), key=lambda item: item[1].kind == "generator"):
            arguments = {"plan": self.plan, "name": name}
            if isinstance(role, WorkerRole):
                reported = [method for method, it in role.methods.items() if it.returns == "metrics"]
                confinement = self._confinement(name, {*role.methods, "close"}, reported)
                self._start(name, role, WorkerSpec(role.worker_class, role.args, confinement))
            elif isinstance(role, ModelRole) and role.edge:
                middle, ends = role.parts
                cloud = self._start(middle.name, middle, WorkerSpec(_CLOUD, arguments))
                edge = self._start(ends.name, ends, WorkerSpec(_EDGE, arguments, self._confinement(name, _ROW_METHODS)))
                self.splits[name] = SplitRole(self.backend, name, role.edge, cloud, edge)
            elif isinstance(role, ModelRole):
                samples_on_transformers = role.generation and self.plan.model_of(name).architecture.on_transformers
                worker = _VLLM if role.on_vllm else _TRANSFORMERS if samples_on_transformers else _WORKERS[role.kind]
                self._start(name, role, WorkerSpec(worker, arguments, self._confinement(name, _ROW_METHODS)))
            self.park(name)
        self.backend.wait([group.ready for group in self.groups.values()])
        for split in self.splits.values():
            split.connect()
        self._open_links()

    def restore(self, checkpoint: Path | None, done: int = 0) -> None:
        """Gives every role its weights for the first step. As in a step, each is parked before the next one wakes."""
        pending, loaded = [], set()
        for name in self.stored_roles:
            if checkpoint and (loading := self._load(name, checkpoint)):
                pending += [*loading, *self.park(name)]
                loaded.add(name)
        first_syncs = {call.role: call for call in reversed(self.plan.calls) if isinstance(call, Sync)}
        for name, call in first_syncs.items():
            if self.plan.model_roles[name].following:  # a reference starts from its own source
                continue
            reads_source = not self.plan.model_roles[name].on_vllm
            loaded_alike = checkpoint is None and reads_source and self._model_of(name) == self._model_of(call.source)
            if name not in loaded and not loaded_alike:
                pending += self.sync(Sync(id=call.id, role=name, source=call.source), step=done if call.stream else 0)
                pending += self.park(name, call.source)
        self.backend.wait([*pending, *self.park(*self.plan.model_roles)])

    def save(self, checkpoint: Path, step: int, kept: list[str]) -> list[Future[object]]:
        futures = []
        for name in self.stored_roles:
            if name in self.splits:
                futures += self.splits[name].save(checkpoint, step, kept)
            else:
                futures.append(self.on_every_rank(name, "save", checkpoint, step, label="checkpoint"))
            futures += self.park(name)
        return futures

    def place_edges(self, run_folder: Path, check: bool) -> None:
        for name in self.splits.keys() & self.stored_roles:
            pool = self._home_of(name)
            named = any(data.checkpoint_folder for data in self.plan.data.values() if data.stays_on == pool)
            self.splits[name].place(run_folder, self.site_of(pool), named, check)

    def site_of(self, pool: str | None) -> Path | None:
        """A folder on the pool's nodes that is no less private than the data which stays there."""
        data = [it for it in self.plan.data.values() if pool and it.stays_on == pool]
        named = [Path(it.checkpoint_folder) for it in data if it.checkpoint_folder]
        return next(iter(named + [site_beside(it.paths[0]) for it in data if it.paths]), None)

    def beside_role(self, name: str, worker: str) -> tuple[Group, Path | None]:
        """Starts a helper in the processes of a worker or reward. Also gives the site whose data that role meets."""
        role = self.plan.roles[name]
        if isinstance(role, RewardRole):
            return self.cpu_workers.beside_reward(name, worker), self.site_of(role.stays_on)
        assert isinstance(role, WorkerRole)
        spec = WorkerSpec(worker, {"group": name}, self._confinement(name))
        self._helpers.append(self.backend.on_devices(f"{name}.state", role.processes, role.parallel, spec))
        return self._helpers[-1], self.site_of(self._home_of(name))

    def check_shared_disk(self, file: Path) -> None:
        for name in self.stored_roles:
            if name in self.splits:
                continue
            hosts = sorted(set(result_of(self.backend, self.on_every_rank(name, "sees", file))) - {None})
            if hosts:
                raise InputError(
                    f"`{name}` could not save a checkpoint: {file.parent} is not on the disk of {', '.join(hosts)}. "
                    "Give `--out` a folder that every node shares"
                )

    def sync(self, call: Sync, step: int) -> list[Future[object]]:
        generator = self.plan.model_roles[call.role]
        if generator.generation and generator.generation.shares_weights_with == call.source:
            return []
        sent = []
        if generator.processes != self.plan.model_roles[call.source].processes:
            sent = [self.on_every_rank(call.source, "send", call.role, step, label=call.id)]
        return [*sent, self.on_every_rank(call.role, "receive", call, step, label=call.id)]

    def park(self, *names: str) -> list[Future[object]]:
        roles = self.plan.model_roles
        parked = [part for name in names if name in roles and roles[name].park for part in roles[name].parts]
        return [self.on_every_rank(part.name, "park") for part in parked]

    def park_after(self, call: Call, later: Sequence[Call]) -> list[Future[object]]:
        leaving, sending = parked_after(call, later, self.groups)
        kept = [self.on_every_rank(name, "park", False) for name in sending if self.plan.model_roles[name].park]
        return self.park(*leaving) + kept

    def missing_kernels(self) -> Iterator[str]:
        for name, part in self.plan.parts.items():
            if not (part.kernels.names or self.plan.model_of(part.role).architecture.on_transformers):
                continue
            if lacks := result_of(self.backend, self.on_every_rank(name, "missing_kernels"))[0]:
                yield f"`{name}` will be slower and need more memory than planned: {'; '.join(lacks)}"

    def peak_memory(self) -> int:
        """Of the fullest process."""
        one_for_each_set = {part.processes: name for name, part in self.plan.parts.items()}
        peaks = [self.on_every_rank(name, "peak_memory") for name in one_for_each_set.values()]
        return max((peak for future in peaks for peak in result_of(self.backend, future)), default=0)

    def on_every_rank(self, role: str, method: str, *args: object, label: str | None = None) -> Future[Any]:
        return self.groups[role].call(method, args, dispatch="broadcast", label=label)

    def close(self) -> None:
        for group in [*self._helpers, *reversed(self.groups.values())]:
            group.close()
        self.cpu_workers.close()

    @property
    def stored_roles(self) -> list[str]:
        """Those whose state a checkpoint holds."""
        roles = self.plan.model_roles.items()
        return [
            name for name, it in roles if it.training or it.following or (it.generation and it.generation.checkpointed)
        ]

    def _start(self, name: str, placed: ModelRole | WorkerRole | Part, spec: WorkerSpec) -> Group:
        self.groups[name] = self.backend.on_devices(name, placed.processes, placed.parallel, spec)
        return self.groups[name]

    def _home_of(self, role: str) -> str | None:
        """The pool that the rows stay on which the role meets."""
        homes = (self.cpu_workers.stays_on[call.id] for call in self.plan.calls if role_of(call) == role)
        return next(filter(None, homes), None)

    def _confinement(
        self, role: str, methods: Collection[str] | None = None, reported: Collection[str] = ()
    ) -> Confinement | None:
        if not self._home_of(role):
            return None
        return Confinement(files=self.cpu_workers.data_files, methods=methods, reported=reported)

    def _load(self, name: str, checkpoint: Path) -> list[Future[object]]:
        if name in self.splits:
            return self.splits[name].load(checkpoint)
        if self.plan.model_roles[name].training:
            return [self.on_every_rank(name, "load_parts", folders_of(checkpoint, name))]
        return [self.on_every_rank(name, "load", checkpoint)] if (checkpoint / name).is_dir() else []

    def _model_of(self, role: str) -> object:
        return self.plan.models[self.plan.model_roles[role].model]

    def _open_links(self) -> None:
        roles = self.plan.model_roles
        pairs = dict.fromkeys((call.source, call.role) for call in self.plan.calls if isinstance(call, Sync))
        for policy, generator in pairs:
            if roles[policy].processes != roles[generator].processes:
                meeting = (policy, generator, self.backend.store_address(roles[policy].processes), uuid.uuid4().hex)
                self.backend.wait([self.on_every_rank(end, "open_link", *meeting) for end in (policy, generator)])
