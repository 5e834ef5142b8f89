"""How the plans of earlier releases are read. Checkpoints hold them, so no step is ever removed.

A new field whose default is what an older plan meant needs no step.
"""

from distrl.compiler.plan.formats import Document, Format
from distrl.compiler.plan.plan import FORMAT_VERSION


def _unmerge_generators(plan: Document) -> None:
    """A generator holds its policy's adapters, where it had them merged into its weights."""
    for call in plan["calls"]:
        if call["op"] == "sync":
            policy, generator = plan["roles"][call["source"]], plan["roles"][call["role"]]
            generator["generation"] |= {"lora": (policy["training"] or {}).get("lora"), "policy_dtype": policy["dtype"]}


def _cap_importance_weights(plan: Document) -> None:
    """Updates get the default `cap`, unless the plan lacks the old log-probs that their weights would need."""
    updated = set()
    for call in plan["calls"]:
        if call["op"] == "train":
            is_only_update = call["role"] not in updated and call["updates"] * call["epochs"] == 1
            kinds = {term["kind"] for term in call["loss"]}
            # Format 1 provided them for `ppo_clip` and `gspo` alone.
            if "custom" in kinds and kinds.isdisjoint(("ppo_clip", "gspo")) and not is_only_update:
                call["cap"] = None
            updated.add(call["role"])


def _store_parts(plan: Document) -> None:
    """A model role's parts were worked out from its layers and its edge."""

    def part(side: Document, chunks: list[tuple[int, int, int, bool, bool]], **naming: object) -> Document:
        keys = ("pp_rank", "first_layer", "layers", "embedding", "head")
        layout = {key: side[key] for key in ("processes", "parallel", "groups")}
        return naming | layout | {"chunks": [dict(zip(keys, chunk, strict=True)) for chunk in chunks]}

    for name, role in plan["roles"].items():
        if role["kind"] in ("reward", "worker"):
            continue
        edge, last, chunks = role["edge"], len(role["layers"]) - 1, []
        start = edge["first_layers"] if edge else 0
        for stage, layers in enumerate(role["layers"]):
            embedding, head = not edge and stage == 0, not edge and stage == last
            chunks.append((stage % role["parallel"]["pp"], start, layers, embedding, head))
            start += layers
        role["parts"] = [part(role, chunks, name=name, role=name)]
        if edge:
            ends = [(0, 0, edge["first_layers"], True, False), (0, start, edge["last_layers"], False, True)]
            role["parts"].append(part(edge, ends, name=f"{name}.edge", role=name, on_edge=True))
            del edge["groups"]


def _list_layers(plan: Document) -> None:
    """A model had a shape alone, and the rest was its family's until a rank read config.json."""
    for model in plan["models"].values():
        shape = model.pop("shape")
        family, is_gpt2, is_mixtral = shape["family"], shape["family"] == "gpt2", shape["family"] == "mixtral"
        mixer = {key: shape[key] for key in ("heads", "kv_heads", "head_size")} | {"kind": "attention"}
        mixer |= {"qk_norm": family.startswith("qwen3"), "qkv_bias": family in ("qwen2", "gpt2"), "out_bias": is_gpt2}
        if shape["experts"]:
            feed_forward = {
                "kind": "experts",
                "count": shape["experts"],
                "top_k": shape["top_k"],
                "normalize": is_mixtral,
            }
        else:
            feed_forward = {"kind": "dense", "activation": "gelu_tanh" if is_gpt2 else "swiglu", "bias": is_gpt2}
        model["provisional"] = model["source"] is not None
        model["architecture"] = {key: shape[key] for key in ("family", "hidden", "vocab", "context", "tied")} | {
            "kinds": [{"mixer": mixer, "feed_forward": feed_forward | {"width": shape["ffn"]}}],
            "pattern": [0] * shape["layers"],
            "rope": None if is_gpt2 else {"channels": shape["head_size"], "base": 1e6 if is_mixtral else 1e4},
            "norm": "layer" if is_gpt2 else "rms",
            "norm_eps": 1e-5 if is_gpt2 or is_mixtral else 1e-6,
        }


def _write_formulas(plan: Document) -> None:
    """Arithmetic was a constant and a weighted sum."""
    types = {call["id"]: call["result"]["type"] for call in plan["calls"] if call.get("result")}
    for call in plan["calls"]:
        if call["op"] == "combine":
            call["formula"] = [call.pop("constant")]
            for weight, term in call.pop("terms"):
                call["formula"] += [weight, {"call": term, "is_reward": types[term] == "rewards"}, "*", "+"]


PLAN_FORMAT = Format(
    FORMAT_VERSION,
    {2: (_unmerge_generators, _cap_importance_weights, _store_parts), 3: (_list_layers, _write_formulas)},
)
