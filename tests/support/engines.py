"""Small models and roles for tests of the engine."""

from dataclasses import replace

from distrl.compiler.families.registry import all_families, architecture_for
from distrl.compiler.layout.parts import with_parts
from distrl.compiler.plan.architecture import Shape
from distrl.compiler.plan.model import Model
from distrl.compiler.plan.placement import Parallel
from distrl.compiler.plan.roles import Generation, ModelRole, Optimizer, Training

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "mixtral", "gpt2")


def tiny_model(family="llama", source=None, **changes):
    """Its vocabulary is odd, so that every tp above 1 pads it."""
    sizes = {"layers": 4, "hidden": 32, "heads": 4, "kv_heads": 2, "head_size": 8, "ffn": 48, "vocab": 101}
    sizes |= {"context": 64, "tied": family in ("llama", "gpt2")}
    if family in ("gpt2", "deepseek_v3", "glm4_moe_lite"):
        sizes["kv_heads"] = 4
    if all_families()[family].is_mixture:
        sizes |= {"experts": 4, "top_k": 2}
    return Model(architecture=architecture_for(Shape(family=family, **sizes | changes)), source=source)


def make_role(model, kind="policy", *, dp=1, tp=1, pp=1, vpp=1, cp=1, ep=1, expert_tp=1, kernels=None, **fields):
    """Any other keyword is a field of `ModelRole`."""
    defaults = {"dtype": "fp32", "layers": (model.shape.layers // (pp * vpp),) * (pp * vpp)}
    if kind in ("policy", "critic"):
        defaults["training"] = Training(optimizer=Optimizer(lr=1e-3))
    if kind == "generator":
        defaults["generation"] = Generation(max_new_tokens=8, cache_tokens=4096)
    elif "micro_tokens" not in fields:
        defaults["micro_batch"] = 2
    parallel = Parallel(dp=dp, tp=tp, pp=pp, vpp=vpp, cp=cp, ep=ep, expert_tp=expert_tp)
    role = ModelRole(kind=kind, model="tiny", parameters=0, processes="main", parallel=parallel, **defaults | fields)
    role = with_parts(kind, role)
    return replace(role, parts=tuple(replace(part, kernels=kernels or part.kernels) for part in role.parts))
