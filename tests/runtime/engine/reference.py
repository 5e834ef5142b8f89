"""The same work in plain transformers and torch, one row at a time."""

from copy import deepcopy
from dataclasses import replace

import torch
import transformers

from distrl.compiler.families.registry import config_for
from distrl.runtime.weights.config import source_architecture
from tests.runtime.engine.jobs import OPTIMIZER, STEPS, TEMPERATURE, Record, row_loss
from tests.support.engines import tiny_model


def save_model(folder, family, scalar_head=False, config=(), **sizes):
    """Every weight is random, norms and biases too, and large enough for attention to matter."""
    model = tiny_model(family, source=str(folder), **sizes)
    settings = config_for(model.shape) | dict(config)
    if vision := settings.pop("vision_config", None):
        settings = {"model_type": family, "text_config": settings, "vision_config": vision}
    settings = transformers.AutoConfig.for_model(**deepcopy(settings), **({"num_labels": 1} if scalar_head else {}))
    torch.manual_seed(0)
    module = _auto_class(scalar_head, bool(vision)).from_config(settings)
    is_centred = model.architecture.norm == "zero_centred_rms"
    for name, parameter in module.named_parameters():
        is_gain = parameter.dim() == 1 and name.endswith("weight") and (not is_centred or "linear_attn" in name)
        parameter.data.normal_(1.0 if is_gain else -2.0 if name.endswith("A_log") else 0.0, 0.15)
    for name, buffer in module.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.15)
    module.save_pretrained(folder)
    return replace(model, architecture=source_architecture(model))


def load(model, scalar_head=False, dtype=torch.float32):
    return _auto_class(scalar_head, model.architecture.wrapped).from_pretrained(model.source, dtype=dtype).eval()


def score(module, row, temperature=TEMPERATURE):
    """A row's log-probs and entropy, or its values."""
    if hasattr(module, "score"):
        hidden = module.base_model(row.tokens[None]).last_hidden_state
        return module.score(hidden)[0, :-1, 0][row.targets[1:]], None
    log_probs = (module(row.tokens[None]).logits.float()[0, :-1][row.targets[1:]] / temperature).log_softmax(-1)
    return log_probs.gather(1, row.tokens[row.targets, None])[:, 0], -(log_probs.exp() * log_probs).sum(-1)


def train(model, rows, entropy=False, scalar_head=False):
    module = load(model, scalar_head)
    groups = [
        {"params": [each for each in module.parameters() if each.dim() > 1]},
        {"params": [each for each in module.parameters() if each.dim() == 1], "weight_decay": 0},
    ]
    adam = torch.optim.AdamW(groups, OPTIMIZER.lr, OPTIMIZER.betas, OPTIMIZER.eps, OPTIMIZER.weight_decay)
    return train_with(module, [adam], rows, entropy)


def train_with(module, optimizers, rows, entropy=False):
    before, norms = torch.cat([score(module, row)[0].detach() for row in rows]), []
    for _ in range(STEPS):
        module.zero_grad()
        for row in rows:
            scores, entropies = score(module, row)
            row_loss(scores, entropies if entropy else None).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(module.parameters(), OPTIMIZER.clip).item())
        for optimizer in optimizers:
            optimizer.step()
    return Record(before, norms, torch.cat([score(module, row)[0].detach() for row in rows]))


def assert_same(record, expected, tolerance=1e-4):
    assert (expected.after - expected.before).abs().max() > 0.05, "training should move the outputs"
    torch.testing.assert_close(record.before, expected.before, atol=tolerance, rtol=0)
    torch.testing.assert_close(record.norms, expected.norms, atol=0, rtol=tolerance)
    torch.testing.assert_close(record.after, expected.after, atol=2 * tolerance, rtol=0)


def _auto_class(scalar_head, wrapped):
    if wrapped:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForSequenceClassification if scalar_head else transformers.AutoModelForCausalLM
