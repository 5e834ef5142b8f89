"""Short digests of the files that a plan reads, by which a resume notices one that was changed in place."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from distrl.compiler.plan.calls import Advantage, Function, MeasureLoss, Train
from distrl.compiler.plan.plan import Plan
from distrl.compiler.plan.roles import EnvironmentRole, RewardRole, WorkerRole

# A larger file is sampled. Any training changes weights throughout.
_BLOCKS, _BLOCK_BYTES = 256, 2**16


def fingerprints(plan: Plan) -> dict[str, str]:
    """By what a user would call the files. It leaves out those that the driver cannot read."""
    files = {Path(file).name: [Path(file)] for file in python_files(plan)}
    for name, model in plan.models.items():
        if model.source and Path(model.source).is_absolute():
            files[weights_of(name)] = sorted(Path(model.source).glob("*.safetensors"))
    return {name: digest for name, paths in files.items() if paths and (digest := sampled_digest(paths))}


def weights_of(model: str) -> str:
    return f"the weights of `{model}`"


def python_files(plan: Plan) -> list[str]:
    symbols = [role.worker_class for role in plan.roles.values() if isinstance(role, WorkerRole)]
    symbols += [it for role in plan.roles.values() if isinstance(role, EnvironmentRole) for it in role.symbols]
    owners: list[RewardRole | Advantage | Function] = [
        *(role for role in plan.roles.values() if isinstance(role, RewardRole)),
        *(call for call in plan.calls if isinstance(call, Advantage | Function)),
    ]
    terms = [term for call in plan.calls if isinstance(call, Train | MeasureLoss) for term in call.loss]
    symbols += [owner.function for owner in owners if owner.function] + [it.function for it in terms if it.function]
    return sorted({symbol.file for symbol in symbols})


def sampled_digest(paths: Iterable[Path]) -> str | None:
    digest = hashlib.sha256()
    try:
        for path in paths:
            size = path.stat().st_size
            digest.update(size.to_bytes(8))
            with path.open("rb") as file:
                for start in range(0, size, max(size // _BLOCKS, _BLOCK_BYTES)):
                    file.seek(start)
                    digest.update(file.read(_BLOCK_BYTES))
    except OSError:
        return None
    return digest.hexdigest()[:16]
