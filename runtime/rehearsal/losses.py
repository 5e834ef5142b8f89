"""Calls each custom loss with tensors on the simulated GPU. On a CPU, a mix of devices would pass unnoticed."""

import traceback
from collections.abc import Collection

import torch

from distrl.compiler.plan.calls import LossTerm
from distrl.runtime.errors import InputError
from distrl.runtime.rehearsal.device.compat import CUDA
from distrl.runtime.rehearsal.device.memory import DeviceFault
from distrl.runtime.user_code import load_symbol, parameters_of

_OWN_INPUTS = {"log_probs", "values", "entropy", "sampled_log_probs", "old_log_probs", "age"}
_TOKENS = 8


def check_devices(term: LossTerm, by_row: Collection[str], sides: int) -> None:
    """`by_row` has the ids of row values. Other failures are the pipeline's to find: these tensors have no values."""
    assert term.function is not None
    try:
        names = (parameters_of(term.function) & _OWN_INPUTS | term.inputs.keys()) - term.settings.keys()
        inputs: dict[str, object] = {}
        for name in names:
            is_scalar = term.inputs.get(name) in by_row
            rows = torch.ones(sides, *[_TOKENS] * (not is_scalar), device=CUDA, requires_grad=name in _OWN_INPUTS)
            inputs[name] = rows[0] if term.per == "row" else rows if is_scalar else list(rows)
        load_symbol(term.function)(**inputs, **term.settings)
    except Exception as error:
        if isinstance(error, DeviceFault) or "device type tensor to numpy" in str(error):
            own = [it for it in traceback.extract_tb(error.__traceback__) if it.filename == term.function.file]
            cause = str(error).replace("meta device", "cuda:0 device")
            lines = "".join(traceback.format_list(own)).rstrip()
            raise InputError(f"on a GPU, `{term.function.name}` would fail: {cause}\n{lines}") from None
