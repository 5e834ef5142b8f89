"""Start-up checks of the short cuts that are sound for a model. All ranks make the same passes, and must agree."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distrl.runtime import progress
from distrl.runtime.engine.transformers.attention import Unsupported
from distrl.runtime.engine.transformers.batches import Padded, pack
from distrl.runtime.engine.transformers.network import Network, Tail
from distrl.runtime.errors import InputError
from distrl.runtime.sequences import Row

# These act only past lengths that no short probe reaches, and count a token's place in the batch, not in its row.
_FAR_SETTINGS = ("attention_chunk_size", "attn_temperature_tuning", "index_topk", "log_scaling_n_floor")
_FAR_LAYERS = ("chunk", "compress", "sparse", "index")
_ROUNDING = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def acts_far(config: Any) -> bool:
    types = [str(each) for each in getattr(config, "layer_types", None) or ()]
    has_setting = any(getattr(config, key, None) for key in _FAR_SETTINGS)
    return has_setting or any(word in each for each in types for word in _FAR_LAYERS)


class StartupChecks:
    def __init__(self, network: Network, dtype: torch.dtype, device: torch.device, context: int) -> None:
        self._network, self._rounding, self.device = network, _ROUNDING[dtype], device
        self._failure: str | None = None  # of the last check
        # From the middle of the vocabulary, since its ends hold the tokens that stand for images or padding.
        vocab, generator = network.skeleton.vocab, torch.Generator().manual_seed(0)
        self.tokens = torch.randint(vocab // 4, vocab // 2 + 1, (3, max(min(12, context), 4)), generator=generator)

    def agree(self, ours: Tensor, theirs: Tensor) -> bool:
        """For most tokens, since rounding may send one to another expert."""
        ours, theirs = (each.float().flatten(0, -2).clamp(min=-1e4) for each in (ours, theirs))
        errors = (ours - theirs).norm(dim=1) / (theirs - theirs.mean(1, keepdim=True)).norm(dim=1).clamp(min=1e-12)
        return bool(ours.isfinite().all() and errors.quantile(0.75) <= self._rounding)

    def passes(self, check: Callable[[], bool]) -> bool:
        """A model whose code fails on a short cut does without it."""
        progress.advance()
        self._failure = None
        try:
            with torch.no_grad():
                verdict = check()
        except Exception as error:
            cause = " ".join(str(error).split())[:200]
            self._failure = (
                cause if isinstance(error, Unsupported) else f"a trial raised {type(error).__name__}: {cause}"
            )
            getattr(self._network, "reset_iter_state", lambda: None)()  # FSDP2 was left in the middle of a pass
            verdict = False
        everywhere = torch.tensor(int(verdict), device=self.device)
        dist.all_reduce(everywhere, dist.ReduceOp.MIN)
        return bool(everywhere)

    def require_causal(self) -> None:
        """Padding is sound only if a token's result depends on neither later tokens nor other rows."""
        name, half = self._network.skeleton.name, self.tokens.shape[1] // 2
        others = self.tokens.roll(1, 0)
        others[0, :half] = self.tokens[0, :half]
        try:
            with torch.no_grad():
                first, second = (self._padded(tokens)[0, :half] for tokens in (self.tokens, others))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model's own code can fail in any way
            raise InputError(
                f"transformers cannot run {name} on text alone: {type(error).__name__}: {error}"
            ) from error
        if not first.isfinite().all():
            raise InputError(
                f"{name} gives values that are not finite: its weights are damaged, or its dtype overflows"
            )
        if not self.agree(first, second):
            raise InputError(
                f"{name} is no causal language model: a token's result depends on later ones or other rows"
            )

    def tail(self) -> Tail | None:
        """The model is shown a wide range of products in its head's place, so that even a high cap is seen."""
        network, head = self._network, self._network.skeleton.head
        if type(head) is not nn.Linear:
            return None
        given = torch.linspace(-200, 200, len(head.weight), device=self.device)[None, None]
        found: list[Tail] = []

        def check() -> bool:
            logits = network(lambda: network.with_product(Padded(self.tokens[:1, :1].to(self.device)), given)).float()
            cap = getattr(network.skeleton.text_config, "final_logit_softcapping", None)
            scale = float(logits[0, 0, -1] / given[0, 0, -1])
            tails = [Tail(), Tail(cap=cap), *[Tail(scale=scale)] * (0 < scale < math.inf)]
            found.extend(it for it in tails if torch.allclose(it(given), logits, rtol=1e-5, atol=1e-5))
            return bool(found)

        return found[0] if self.passes(check) else None

    def obstacle_to_packing(self) -> str | None:
        """None if packed rows with a shared prefix give what each gives alone."""
        skeleton = self._network.skeleton
        if acts_far(skeleton.text_config):
            return "its attention is chunked or sparse in long rows"
        if not getattr(skeleton.decoder, "_supports_attention_backend", True):
            return "its code takes no other attention than its own"
        return None if self.passes(self._packs) else self._failure or "packed rows gave other results in a trial"

    def _packs(self) -> bool:
        network, tokens, shared = self._network, self.tokens.clone(), self.tokens.shape[1] // 3
        tokens[2, :shared] = tokens[1, :shared]
        targets = torch.arange(tokens.shape[1]) >= shared
        rows = [Row(tokens[0], targets), *(Row(each, targets, 0, shared) for each in tokens[1:])]
        inputs, packed = pack(rows, self.device)

        def poison(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
            """NaN shows any path from the first row to the others, however weak."""
            return embedded.index_fill(1, torch.arange(tokens.shape[1] - 1, device=self.device), torch.nan)

        with network.skeleton.decoder.get_input_embeddings().register_forward_hook(poison):
            hidden = network(lambda: network.hidden(inputs))
        at_targets = hidden[packed.sources][torch.from_numpy(packed.predictors)][packed.places.argsort()]
        ours, theirs = at_targets.unflatten(0, (3, -1)), self._padded(tokens)[:, shared - 1 : -1]
        return bool(network.attention.kinds) and all(self.agree(ours[row], theirs[row]) for row in (1, 2))

    def _padded(self, tokens: Tensor) -> Tensor:
        hidden: Tensor = self._network(lambda: self._network.hidden(Padded(tokens.to(self.device))))
        return hidden.reshape(*tokens.shape, -1)
