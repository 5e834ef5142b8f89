"""Decides which roles share a process on each device."""

from collections.abc import Iterable

from distrl.compiler.context import Context
from distrl.compiler.examples import REINFORCED, SUPERVISED
from distrl.compiler.plan.placement import ProcessSet
from distrl.compiler.plan.vllm_config import ENVIRONMENT
from distrl.compiler.roles.vllm import UNSUPPORTED_BY_VLLM, uses_vllm
from distrl.dsl.diagnostic import Check
from distrl.dsl.schema.roles import PlacedRole, Worker

CONFLICTING_ENV = Check(
    "conflicting-env",
    "error",
    "Roles that must share processes give one environment variable different values.",
    example="""
    - pool main { device = cpu, share = process }
    + pool main { device = cpu, share = device }
      role actor: policy { model = tiny, pool = main, env { MODE = "train" }, optimizer { lr = 1e-5 } }
      role rollout: generator { model = tiny, pool = main, env { MODE = "sample" }, max_new_tokens = 32 }""",
    context=REINFORCED,
)
RESERVED_ENV = Check(
    "reserved-env",
    "error",
    "A role's `env` sets a variable that gives each process its rank, its peers or its device. The runtime sets those.",
    example="""
    - role actor: policy { model = tiny, pool = main, env { CUDA_VISIBLE_DEVICES = "0" }, optimizer { lr = 1e-5 } }
    + role actor: policy { model = tiny, pool = main[0:1], optimizer { lr = 1e-5 } }""",
    context=SUPERVISED,
)
_RESERVED = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "CUDA_VISIBLE_DEVICES",
    "VLLM_HOST_IP",
    "VLLM_TARGET_DEVICE",
)


def process_sets(context: Context, roles: Iterable[str]) -> tuple[dict[str, ProcessSet], dict[str, str]]:
    """The sets by name, and the set of each role and edge. A set is named after those that share it."""
    members: dict[object, dict[str, str]] = {}  # the key of each role or edge in a set, and its role
    for role in roles:
        for key in filter(context.devices.__contains__, (role, f"{role}.edge")):
            members.setdefault(_identity(context, key, role), {})[key] = role
    sets, names = {}, dict[str, str]()
    for owners in members.values():
        name = "+".join(owners)
        sets[name] = ProcessSet(devices=context.devices[next(iter(owners))], env=_environment(context, owners))
        names |= dict.fromkeys(owners, name)
    return sets, names


def _block(context: Context, role: str) -> PlacedRole:
    block = context.spec.roles[role]
    assert isinstance(block, PlacedRole)
    return block


def _identity(context: Context, key: str, role: str) -> object:
    devices, block = context.devices[key], _block(context, role)
    shares = {context.spec.pools[part.pool].share for part in devices}
    if uses_vllm(block) and "process" in shares:
        _refuse_company(context, key)
    # vLLM takes torch's default group and replaces parts of torch, which Megatron would not survive.
    if "device" in shares or uses_vllm(block):
        return key
    if "process" in shares:
        return devices
    # A worker's code may start or end a torch world of its own, so it shares one only when told to.
    return key if isinstance(block, Worker) else (devices, frozenset(block.env.items()))


def _refuse_company(context: Context, role: str) -> None:
    spec, devices = context.spec, context.devices[role]
    if other := next((key for key, theirs in context.devices.items() if key != role and theirs == devices), None):
        context.report(
            UNSUPPORTED_BY_VLLM(
                f"`share = process` puts `{other}` in the processes of `{role}`, and vLLM needs its own",
                *(spec.mark(f"{part.pool}.share") for part in devices),
                spec.mark(f"{role}.engine"),
                help="remove `share`: the two still take turns on the same devices",
            )
        )


def _environment(context: Context, owners: dict[str, str]) -> dict[str, str]:
    spec, env, setters = context.spec, dict[str, str](), dict[str, str]()
    for key, role in owners.items():
        fixed = ENVIRONMENT if uses_vllm(_block(context, role)) else {}
        env |= fixed
        for name, value in _block(context, role).env.items():
            first = setters.setdefault(name, role)
            if name in _RESERVED:
                message, help = f"the runtime sets `{name}` for each process", "choose devices with `pool`"
                context.report(RESERVED_ENV(message, spec.mark(f"{role}.env.{name}"), help=help))
            elif fixed.get(name, value) != value:
                message = f"the runtime sets `{name}` to {fixed[name]} for vLLM"
                context.report(RESERVED_ENV(message, spec.mark(f"{role}.env.{name}"), help="remove it"))
            elif env.setdefault(name, value) != value:
                context.report(
                    CONFLICTING_ENV(
                        f"`{first}` and `{role}` share processes, and give `{name}` different values",
                        *(spec.mark(f"{each}.env.{name}") for each in (role, first)),
                        *(spec.mark(f"{part.pool}.share") for part in context.devices[key]),
                        help="give each role its own processes with `share = device`, or remove `share`",
                    )
                )
    return env
