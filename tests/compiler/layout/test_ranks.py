from functools import cache
from math import lcm

import pytest

from distrl.compiler.layout.legality import legal_layouts
from distrl.compiler.layout.ranks import rank_groups
from distrl.compiler.plan.architecture import Architecture, Attention, Experts, Layer, Shape

# Every size up to 64 divides this shape, so only the rules of the grids limit the layouts.
ANY = lcm(*range(1, 65))
SHAPE = Shape(
    family="mixtral", layers=ANY, hidden=ANY, heads=ANY, kv_heads=ANY, head_size=2, ffn=ANY, vocab=8, context=8,
    tied=False, experts=ANY, top_k=1,
)  # fmt: skip
_LAYER = Layer(Attention(heads=ANY, kv_heads=ANY, head_size=2), Experts(count=ANY, top_k=1, width=ANY))
MODEL = Architecture(
    family="mixtral", hidden=ANY, vocab=8, context=8, tied=False, kinds=(_LAYER,), pattern=(0,), rope=None
)
vars(MODEL)["shape"] = SHAPE  # no list could hold that many layers


@pytest.mark.slow
def test_groups_equal_megatrons_on_every_legal_layout_of_up_to_64_ranks():
    from megatron.core.parallel_state import RankGenerator

    @cache
    def oracle(name, **sizes):
        return tuple(map(tuple, RankGenerator(**sizes, order="tp-cp-ep-dp-pp").get_ranks(name)))

    layouts = [sizes for world in range(1, 65) for sizes in legal_layouts(MODEL, world, {"vpp": 1})]
    assert len({(each.dp, each.tp, each.cp, each.pp) for each in layouts}) == sum(
        64 // (tp * cp * pp) for tp in range(1, 65) for cp in range(1, 65) for pp in range(1, 65)
    )
    for sizes in layouts:
        groups = rank_groups(sizes)
        for name in ("tp", "cp", "dp", "pp"):
            assert getattr(groups, name) == oracle(name, tp=sizes.tp, ep=1, dp=sizes.dp, pp=sizes.pp, cp=sizes.cp)
        expert_dp = sizes.world // (sizes.expert_tp * sizes.ep * sizes.pp)
        assert groups.ep == oracle("ep", tp=sizes.expert_tp, ep=sizes.ep, dp=expert_dp, pp=sizes.pp, cp=1)
