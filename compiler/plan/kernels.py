"""Which fast kernels a part of a role uses. Without one, plain torch gives the same result."""

from dataclasses import dataclass, fields
from functools import lru_cache

from distrl.compiler.plan.architecture import Architecture
from distrl.compiler.plan.model import Dtype

# Attention gathers keys for the samples of one prompt. A call takes at most this many times the pass's own keys.
KEY_COPIES = 2
SEQUENCE_PADDING = 128  # flash attention's backward pass pads each sequence by this many tokens
DELTA_CHUNK = 64  # tokens that the delta rule solves together
LOGIT_ROWS = 2048  # targets whose logits exist at a time
# What `offload` has on its way to or from the host at a time.
ACTIVATION_WINDOW_BYTES = 2**29
ADAM_PIECE, ADAM_LANES = 2**23, 3  # values of each of the three kinds, in each lane
MUON_ROUND = 2**25  # values that a rank orthogonalises at a time, unless one matrix has more


@dataclass(frozen=True, kw_only=True)
class Kernels:
    varlen_attention: bool = False  # flash attention over packed rows, without padding
    fused: bool = False  # Triton: norms with residuals, SwiGLU, RoPE, log-probs and paged attention
    grouped_experts: bool = False  # one product for all of a rank's experts
    sliced_logits: bool = False  # they are computed again in the backward pass

    @property
    def names(self) -> list[str]:
        return [each.name for each in fields(self) if getattr(self, each.name)]


@lru_cache(maxsize=256)
def kernels_for(capability: tuple[int, int], architecture: Architecture, dtype: Dtype, expert_tp: int) -> Kernels:
    if capability == (0, 0):  # a CPU, where computing logits twice would cost more than it saves
        return Kernels()
    absent = missing_kernels(capability, architecture, dtype, expert_tp)
    return Kernels(
        varlen_attention="varlen_attention" not in absent,
        fused="fused" not in absent,
        grouped_experts=architecture.experts is not None and "grouped_experts" not in absent,
        sliced_logits=True,
    )


def missing_kernels(
    capability: tuple[int, int], architecture: Architecture, dtype: Dtype, expert_tp: int
) -> dict[str, str]:
    """Those that a GPU would use but cannot, each with what it needs."""
    absent = {}
    if dtype == "fp32":
        absent["varlen_attention"] = "bf16 or fp16"
    if any(each.kernel_width % 8 or each.kernel_width > 256 for each in architecture.mixers):
        absent["varlen_attention"] = "a head size that is a multiple of 8, up to 256"
    if capability < (8, 0):
        absent["varlen_attention"] = absent["fused"] = "an Ampere GPU or a later one"
    if experts := architecture.experts:
        if architecture.hidden % 8 or experts.width // expert_tp % 8:
            absent["grouped_experts"] = "expert matrices whose sides are multiples of 8"
        if dtype != "bf16":
            absent["grouped_experts"] = "bf16"
        if capability[0] not in (9, 10):  # elsewhere torch loops over the experts itself
            absent["grouped_experts"] = "a Hopper GPU or a B200"
    return absent
