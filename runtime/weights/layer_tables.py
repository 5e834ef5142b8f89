"""The table's rows for each kind of layer. `ours` is the engine's module, and `theirs` the layer's name on the hub."""

from collections.abc import Iterator
from dataclasses import replace

from distrl.compiler.plan.architecture import Attention, DeltaNet, Dense, Experts, LatentAttention, Layer
from distrl.runtime.weights.shards import FIXED, Run, Shard, ShardMaker, share


def layer_shards(maker: ShardMaker, layer: Layer, ours: str, theirs: str) -> Iterator[Shard]:
    names, hidden = maker.names, maker.hidden
    yield from maker.norm(f"{ours}.input_layernorm", f"{theirs}.{names.attention_norm}", hidden)
    mixer, their_attention = f"{ours}.self_attention", f"{theirs}.{names.attention}"
    match layer.mixer:
        case Attention():
            yield from _attention(maker, layer.mixer, mixer, their_attention)
        case LatentAttention():
            yield from _latent_attention(maker, layer.mixer, mixer, their_attention)
        case DeltaNet():
            yield from _delta_net(maker, layer.mixer, mixer, f"{theirs}.{names.delta_net}")
    yield from maker.norm(f"{ours}.pre_mlp_layernorm", f"{theirs}.{names.mlp_norm}", hidden)
    match layer.feed_forward:
        case Dense():
            yield from _dense(maker, layer.feed_forward, f"{ours}.mlp", f"{theirs}.{names.mlp}")
        case Experts():
            yield from _experts(maker, layer.feed_forward, f"{ours}.mlp", f"{theirs}.{names.mlp}")


def _attention(maker: ShardMaker, kind: Attention, ours: str, theirs: str) -> Iterator[Shard]:
    size, hidden = kind.head_size, maker.hidden
    widths = (kind.heads // kind.kv_heads * size * (1 + kind.gated), size, size)
    modules = [f"{theirs}.{name}" for name in maker.names.qkv]
    if len(modules) == 1:  # one canonical matrix: all queries, all keys, all values
        runs = [Run(modules[0], 3 * hidden, third * hidden, size) for third in range(3)]
    else:
        runs = [Run(name, width * kind.kv_heads, 0, width) for name, width in zip(modules, widths, strict=True)]
    # Each KV head's queries, then its key, then its value. tp cuts that evenly, also through a head if it must.
    runs = [replace(run, first=run.first + group * run.count) for group in range(kind.kv_heads) for run in runs]
    yield from maker.linear(f"{ours}.linear_qkv", maker.cut(runs), hidden, bias=kind.qkv_bias, adapter=f"{theirs}.qkv")
    if kind.qk_norm:
        yield from maker.norm(f"{ours}.q_layernorm", f"{theirs}.q_norm", size)
        yield from maker.norm(f"{ours}.k_layernorm", f"{theirs}.k_norm", size)
    yield from maker.output(f"{ours}.linear_proj", f"{theirs}.{maker.names.out}", kind.heads * size, kind.out_bias)


def _latent_attention(maker: ShardMaker, kind: LatentAttention, ours: str, theirs: str) -> Iterator[Shard]:
    def own_heads(module: str, size: int) -> list[Run]:
        return maker.cut([Run(module, kind.heads * size, 0, kind.heads * size)])

    hidden, queries = maker.hidden, f"{theirs}.{'q_b_proj' if kind.query_rank else 'q_proj'}"
    if kind.query_rank:
        yield maker.whole(f"{ours}.q_down.weight", f"{theirs}.q_a_proj.weight", kind.query_rank, hidden)
        yield from maker.norm(f"{ours}.q_layernorm", f"{theirs}.q_a_layernorm", kind.query_rank)
    runs = own_heads(queries, kind.plain_size + kind.rotary_size)
    yield from maker.linear(f"{ours}.linear_q", runs, kind.query_rank or hidden, adapter=queries)
    cached = kind.latent_size + kind.rotary_size
    yield maker.whole(f"{ours}.kv_down.weight", f"{theirs}.kv_a_proj_with_mqa.weight", cached, hidden)
    yield from maker.norm(f"{ours}.kv_layernorm", f"{theirs}.kv_a_layernorm", kind.latent_size)
    runs = own_heads(f"{theirs}.kv_b_proj", kind.plain_size + kind.value_size)
    yield from maker.linear(f"{ours}.kv_up", runs, kind.latent_size)
    yield from maker.output(f"{ours}.linear_proj", f"{theirs}.{maker.names.out}", kind.heads * kind.value_size)


def _delta_net(maker: ShardMaker, kind: DeltaNet, ours: str, theirs: str) -> Iterator[Shard]:
    heads, own = kind.key_heads, share(kind.key_heads, maker.coordinate.tp, maker.parallel.tp)
    each = kind.value_heads // heads
    # For each key head: its query and key, and its value heads' values, gates and two rates.
    widths = [kind.key_size] * 2 + [each * kind.value_size] * 2 + [each] * 2

    def runs_of(modules: list[str], by_head: bool = False) -> Iterator[Run]:
        for place, (module, width) in enumerate(zip(modules, widths, strict=False)):
            parts = [it if other == module else 0 for other, it in zip(modules, widths, strict=False)]
            before, stride = sum(parts[:place]), sum(parts)
            if by_head:
                yield from (Run(module, heads * stride, head * stride + before, width) for head in own)
            else:
                yield Run(module, heads * stride, heads * before + own.start * width, len(own) * width)

    inputs = [f"{theirs}.{name}" for name in maker.names.delta_inputs]
    runs = list(runs_of(inputs, by_head=len(set(inputs[:4])) == 1))
    yield from maker.linear(f"{ours}.linear_in", runs, maker.hidden, adapter=f"{theirs}.in_proj")
    yield from maker.rows(f"{ours}.filters", list(runs_of([f"{theirs}.conv1d.weight"] * 3)), (1, kind.taps), "normal")
    for name, stored, start in (("log_rate", "A_log", "zeros"), ("step_bias", "dt_bias", "ones")):
        run = Run(f"{theirs}.{stored}", kind.value_heads, own.start * each, len(own) * each)
        yield from maker.rows(f"{ours}.{name}", [run], (), start)  # type: ignore[arg-type]
    yield maker.whole(f"{ours}.gain", f"{theirs}.norm.weight", kind.value_size, start="ones")
    yield from maker.output(f"{ours}.linear_proj", f"{theirs}.out_proj", kind.value_heads * kind.value_size)


def _dense(maker: ShardMaker, kind: Dense, ours: str, theirs: str) -> Iterator[Shard]:
    features = share(kind.width, maker.coordinate.tp, maker.parallel.tp)
    up = _up_runs(maker, theirs, kind.width, features)
    yield from maker.linear(f"{ours}.linear_fc1", up, maker.hidden, bias=kind.bias, adapter=f"{theirs}.fc1")
    yield from maker.output(f"{ours}.linear_fc2", f"{theirs}.{maker.names.down}", kind.width, kind.bias)


def _experts(maker: ShardMaker, kind: Experts, ours: str, theirs: str) -> Iterator[Shard]:
    hidden, coordinate, parallel = maker.hidden, maker.coordinate, maker.parallel
    yield maker.whole(f"{ours}.router.weight", f"{theirs}.gate.weight", kind.count, hidden)
    if kind.router == "sigmoid":
        yield maker.whole(f"{ours}.router.{FIXED}", f"{theirs}.gate.e_score_correction_bias", kind.count, start="zeros")
    features = share(kind.width, coordinate.expert_tp, parallel.expert_tp)
    for local, expert in enumerate(share(kind.count, coordinate.ep, parallel.ep)):
        module = f"{theirs}.experts.{expert}"
        up, down = _up_runs(maker, module, kind.width, features), Run(f"{module}.{maker.names.down}", hidden, 0, hidden)
        for name, rows, shards in (
            ("fc1", 2 * len(features), maker.linear("", up, hidden)),
            ("fc2", hidden, maker.linear("", [down], kind.width, features)),
        ):
            for shard in shards:
                yield replace(shard, parameter=f"{ours}.experts.{name}", row=local * rows + shard.row, expert=local)
    if kind.shared:
        yield from _dense(maker, kind.shared, f"{ours}.shared", f"{theirs}.{maker.names.shared_expert}")
    if kind.shared_gate:
        yield maker.whole(f"{ours}.shared_gate.weight", f"{theirs}.shared_expert_gate.weight", 1, hidden)


def _up_runs(maker: ShardMaker, theirs: str, width: int, features: range) -> list[Run]:
    """Gate and up are each cut first and joined after, so that a rank's two halves match."""
    return [Run(f"{theirs}.{name}", width, features.start, len(features)) for name in maker.names.up]
