"""Each GPU kernel as the engine calls it, beside the same in plain torch. Sizes are odd, so that masks matter."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from torch.nn import functional

from distrl.compiler.plan.kernels import Kernels
from distrl.runtime.engine import log_probs
from distrl.runtime.kernels import heads, matmul, norm, swiglu
from distrl.runtime.kernels.latent_attention import latent_attention
from distrl.runtime.kernels.paged_attention import TritonPagedAttention
from distrl.runtime.kernels.rows import sum_rows
from distrl.runtime.kernels.spans import AttentionMetadata, Scores
from distrl.runtime.kernels.varlen_attention import VarlenAttention
from tests.runtime.kernels import paged_cases

# Of the largest error, over the largest value.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_ALONE = SimpleNamespace(size=lambda: 1)


def _normed(values, gain):
    return functional.rms_norm(values, gain.shape, gain, 1e-3)


def _norms(hidden, change, gain, ours):
    if not ours:
        return _normed(hidden + change, gain), hidden + change, _normed(hidden, gain)
    with patch.object(norm, "GPU_PARTS", 3):
        return *norm.add_and_norm(hidden, change, gain, 1e-3), norm.add_and_norm(hidden, None, gain, 1e-3)[0]


def _gate(inputs, ours):
    return [swiglu.swiglu(inputs, fused=ours)]


def _scaled_gate(inputs, scales, gradient, ours):
    inputs, scales, gradient = (each.detach() for each in (inputs, scales, gradient))
    if ours:
        return swiglu.activate(inputs, scales.float(), True), *swiglu.gradients(gradient, inputs, scales.float(), True)
    outputs = swiglu.swiglu(inputs.requires_grad_()) * scales.requires_grad_()[:, None]
    return outputs.detach(), *torch.autograd.grad(outputs, (inputs, scales), gradient)


def _heads(mixed, own, partner, *gains, ours):
    rotation = heads.Rotation(own.detach(), partner.detach())
    if ours:
        return heads.split_and_rotate(mixed, rotation, gains or None, 1e-3)
    *both, value = mixed[:, :, :-2].flatten(1, 2), mixed[:, :, -2], mixed[:, :, -1]
    both = map(_normed, both, gains) if gains else both
    turned = ((it, torch.cat(it.chunk(2, -1)[::-1], -1)) for it in both)
    return *(it * rotation.own + other * rotation.partner for it, other in turned), value


def _sums(rows, ours):
    places = torch.tensor([[3, 0, -1], [-1, -1, -1], [4, 1, 2]])
    if not ours:
        return [(rows[places] * (places >= 0)[:, :, None]).sum(1).detach()]
    sum_rows(rows.detach(), places.to(rows.device), sums := rows.new_empty(3, rows.shape[1]))
    return [sums]


def _log_probs(hidden, weight, ours):
    rows, labels, real = np.array([0, 1, 1, 1, 2, 3, 4]), np.array([7, 4100, 4100, 0, 4096, 1, 4095]), len(weight) - 3
    if ours:
        with patch.object(log_probs, "LOGIT_ROWS", 2):
            softmax = log_probs.Softmax(real, 7.0, True, _ALONE)
            return [log_probs.log_probs(hidden, weight, rows, labels, softmax, Kernels(fused=True))]
    logs = (hidden @ weight[:real].T / 7).log_softmax(1)
    return [torch.stack([logs[rows, labels], -(logs.exp() * logs).sum(1)[rows]], 1)]


def _attention(query, key, value, ours, scale=None, window=0):
    """A prompt, three samples of it, and a row of its own."""
    prompt, bounds = np.arange(150), [(150, 170), (170, 171), (171, 260)]
    spans = [AttentionMetadata(0, 150, prompt), AttentionMetadata(260, 40, np.arange(260, 300))]
    spans += [AttentionMetadata(a, b - a, np.concatenate([prompt, np.arange(a, b)])) for a, b in bounds]
    if ours:
        return [VarlenAttention(spans, len(key), query.device)(query, key, value, Scores(scale, window))]
    sees = torch.zeros(300, 300, dtype=torch.bool)
    for span in spans:
        for place in range(span.length):
            sees[span.start + place, span.keys[: span.earlier + place + 1][-window:]] = True
    inputs = (each.transpose(0, 1) for each in (query, key, value))
    return [functional.scaled_dot_product_attention(*inputs, sees, scale=scale, enable_gqa=True).transpose(0, 1)]


def _latents(query, cached, ours):
    """Rows of 1, 17 and 50 tokens on scattered pages. The values are a latent's first 40 channels."""
    query, cached, pages, lengths = (
        query.detach(),
        cached.detach(),
        [[4, 0, 0, 0], [6, 1, 0, 0], [3, 5, 0, 2]],
        [1, 17, 50],
    )
    if ours:
        table, positions = (torch.tensor(each, device=query.device) for each in (pages, lengths))
        latent_attention(query, cached, table.int(), positions - 1, 0.2, output := query.new_empty(3, 20, 40))
        return [output]
    seen = [cached[own].flatten(0, 2)[:length] for own, length in zip(pages, lengths, strict=True)]
    return [torch.stack([(0.2 * q @ it.T).softmax(1) @ it[:, :40] for q, it in zip(query, seen, strict=True)])]


def _products(inputs, weight, bias, ours):
    if ours:
        return matmul.linear(inputs, weight, bias), matmul.linear(inputs, weight, in_fp32=True)
    return functional.linear(inputs, weight, bias), functional.linear(inputs, weight)


def _grouped(rows, weights, ours):
    """One expert has no rows, none has a multiple of 8, and the last rows are nobody's."""
    rows, weights, counts = rows.detach(), weights.detach(), [3, 0, 21, 9]
    if not ours:
        pairs = list(zip(rows[:33].split(counts), weights, strict=True))
        return torch.cat([a @ b.T for a, b in pairs]), torch.cat([a @ b for a, b in pairs])
    ends = torch.tensor(counts, device=rows.device).cumsum(0, dtype=torch.int32)
    return [functional.grouped_mm(rows, each, offs=ends)[:33] for each in (weights.mT, weights)]


# Each function, and the shapes of its inputs.
TRITON = {
    "norm": (_norms, [(7, 1, 200), (7, 1, 200), (200,)]),
    "swiglu": (_gate, [(3, 1, 2 * 1100)]),
    "experts' swiglu": (_scaled_gate, [(3, 2 * 1100), (3,), (3, 1100)]),
    "rope": (_heads, [(3, 2, 5, 24), (3, 1, 24), (3, 1, 24)]),
    "rope after norms": (_heads, [(3, 2, 3, 32), (3, 1, 32), (3, 1, 32), (32,), (32,)]),
    "sum of rows": (_sums, [(5, 1100)]),
    "log-probs": (_log_probs, [(5, 24), (4200, 24)]),
    "paged attention": (None, []),
    "latent attention": (_latents, [(3, 20, 56), (7, 16, 1, 56)]),
}
LIBRARY = {
    "varlen attention": (_attention, [(300, 4, 64), (300, 2, 64), (300, 2, 64)]),
    "sliding window": (partial(_attention, scale=0.1, window=40), [(300, 4, 64), (300, 2, 64), (300, 2, 64)]),
    "weight gradient": (_products, [(37, 48), (24, 48), (24,)]),
    "grouped product": (_grouped, [(40, 64), (4, 64, 64)]),
}


def largest_error(case, dtype, device):
    function, shapes = (TRITON | LIBRARY)[case]
    if function is None:
        return max(
            paged_cases.largest_error(TritonPagedAttention(), it, dtype, device, window)
            for it, window in zip(paged_cases.SHAPES, (0, 0, 0, 70), strict=False)
        )
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    ours = _results(function, [each.to(device, copy=True) for each in inputs], True)
    exact = _results(function, [each.double() for each in inputs], False)
    errors = [(a - b).abs().max() / b.abs().max().clamp(min=1e-9) for a, b in zip(ours, exact, strict=True)]
    return float(torch.stack(errors).max().nan_to_num(torch.inf))


def _results(function, inputs, ours):
    """The outputs, and the gradients of all inputs."""
    for each in inputs:
        each.requires_grad_().main_grad = torch.zeros_like(each, dtype=torch.float32)
    outputs = function(*inputs, ours=ours)
    if terms := [
        (it.float() * torch.arange(it.numel()).cos().view(it.shape).to(it.device)).sum()
        for it in outputs
        if it.requires_grad
    ]:
        sum(terms).backward()
    gradients = [each.main_grad + (0 if each.grad is None else each.grad) for each in inputs]
    return [each.detach().cpu().double() for each in (*outputs, *gradients)]
