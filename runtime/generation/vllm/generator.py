"""One rank of vLLM as a generation engine. Each completion is a request of its own to vLLM, with its own seed."""

from dataclasses import dataclass, field
from itertools import chain

import torch
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from distrl.compiler.plan.model import Model
from distrl.compiler.plan.roles import ModelRole
from distrl.runtime.errors import InputError, RunError
from distrl.runtime.generation.protocol import Completion, Detokenize, Endings, FinishReason, Request, Sampling
from distrl.runtime.generation.vllm.arguments import start_engine
from distrl.runtime.generation.vllm.loading import ADAPTER, HostWeights, fixed_weights, load_adapter, load_model
from distrl.runtime.weights.slices import Views
from distrl.runtime.weights.table import changing, frozen


@dataclass
class _Sequence:
    request: Request
    index: int
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)

    def ended(self, reason: FinishReason) -> Completion:
        return Completion(
            request=self.request.id,
            index=self.index,
            tokens=self.tokens,
            log_probs=self.log_probs,
            versions=self.versions,
            finish_reason=reason,
        )


class VllmGenerator:
    """Weights arrive in a copy on the host. So a sync needs no room on the device, and sleeping copies nothing."""

    def __init__(
        self, role: ModelRole, model: Model, sampling: Sampling, detokenize: Detokenize, device: torch.device, host: str
    ) -> None:
        self._role, self._shape, self._sampling, self._device = role, model.shape, sampling, device
        self._model, self._endings = model, Endings(sampling, detokenize)
        self._fixed = list(fixed_weights(model, role))
        self.engine = start_engine(role, model, sampling, device, host)
        self._weights = HostWeights(model, role, changing)
        self._frozen: HostWeights | None = None  # until vLLM has them
        self._open: dict[str, _Sequence] = {}
        self._version: int | None = None
        self._asleep = False
        self._loaded = False  # vLLM has the host's weights
        self._drops_cache = False  # at the next load
        self._verified = False  # a load has reached all of vLLM's parameters; every load has the same tensors

    def submit(self, request: Request) -> None:
        self._check(request)
        self.wake()
        for index, seed in enumerate(request.seeds):
            settings = SamplingParams(
                seed=seed,
                temperature=request.temperature,
                top_p=request.top_p,
                top_k=request.top_k,
                max_tokens=request.max_new_tokens,
                min_tokens=request.min_new_tokens,
                stop_token_ids=sorted(token for token in self._sampling.end_tokens if token < self._shape.vocab),
                logprobs=0,  # of the drawn token alone
                detokenize=False,
                output_kind=RequestOutputKind.DELTA,
            )
            prompt = {"prompt_token_ids": list(request.prompt), "cache_salt": str(request.cache_salt)}
            key, adapter = f"{request.id}/{index}", ADAPTER if self._role.lora else None
            self.engine.add_request(key, prompt, settings, lora_request=adapter, priority=request.priority)
            self._open[key] = _Sequence(request, index)

    def busy(self) -> bool:
        return bool(self._open)

    def step(self) -> list[Completion]:
        self.wake()
        assert self._version is not None
        ended = []
        for output in self.engine.step():
            sequence, (drawn,) = self._open[output.request_id], output.outputs
            for token, chances in zip(drawn.token_ids, drawn.logprobs or (), strict=True):
                sequence.tokens.append(token)
                sequence.log_probs.append(chances[token].logprob)
                sequence.versions.append(self._version)
                if reason := self._endings.reason(sequence.request, sequence.tokens, len(sequence.tokens)):
                    ended.append(self._end(output.request_id, reason))
                    break
            else:
                if output.finished:
                    raise RunError(
                        f"vLLM ended a completion after {len(sequence.tokens)} tokens: {drawn.finish_reason}"
                    )
        return ended

    def abort(self, request: int) -> list[Completion]:
        return [self._end(key, "abort") for key, it in list(self._open.items()) if it.request.id == request]

    def sleep(self) -> None:
        if self._role.park and not self._asleep:
            # Level 2 drops the weights. Those beneath LoRA are not in our copy, so level 1 moves them to the host.
            self.engine.sleep(level=1 if self._role.lora else 2, mode="keep")
            self._asleep, self._loaded = True, self._loaded and bool(self._role.lora)

    def wake(self) -> None:
        if self._version is None or (self._role.lora and not self._verified and self._frozen is None):
            raise RunError("vLLM has been given no weights yet")
        if self._asleep:
            self.engine.wake_up(["weights"])
        if not self._loaded:
            self._load()
        if self._asleep:
            self.engine.wake_up()  # the cache comes last, so that loading has its room
            self._asleep = False

    def weights(self) -> Views:
        return self._weights.views

    def weights_changed(self, version: int, keep_cache: bool = False) -> None:
        self._version, self._loaded = version, False
        self._drops_cache |= not keep_cache

    def frozen_weights(self) -> Views:
        """This rank's slices of those beneath LoRA's adapters, to be written once, before any sampling."""
        self._frozen = HostWeights(self._model, self._role, frozen)
        return self._frozen.views

    def close(self) -> None:
        self.engine.engine_core.shutdown()

    def _load(self) -> None:
        if self._frozen:
            load_model(self.engine, chain(self._frozen.gathered(self._device), self._fixed), self._device, verify=True)
            self._frozen, self._verified = None, True
        tensors = self._weights.gathered(self._device)
        if lora := self._role.lora:
            load_adapter(self.engine, tensors, self._model.architecture, self._role, lora)
        else:
            load_model(self.engine, chain(tensors, self._fixed), self._device, verify=not self._verified)
            self._verified = True
        # An update leaves vLLM's cached prefixes in place. Sleeping has dropped them already.
        if self._drops_cache and not self._asleep and not self.engine.reset_prefix_cache(reset_running_requests=True):
            raise RunError("vLLM could not drop what it had cached with the older weights")
        self._loaded, self._drops_cache = True, False

    def _end(self, key: str, reason: FinishReason) -> Completion:
        self.engine.abort_request([key])  # vLLM knows nothing of stop texts
        return self._open.pop(key).ended(reason)

    def _check(self, request: Request) -> None:
        length, longest = len(request.prompt), self.engine.model_config.max_model_len
        if not length:
            raise InputError("a prompt has no tokens, so there is nothing to continue")
        if (largest := max(request.prompt)) >= self._shape.vocab:
            raise InputError(f"a row holds the token {largest}, but the model's vocabulary has {self._shape.vocab}")
        if length + request.max_new_tokens > longest:
            sizes = f"a prompt of {length} tokens and {request.max_new_tokens} new ones"
            raise InputError(f"{sizes} do not fit in the {longest} that the plan gives vLLM for a row")
