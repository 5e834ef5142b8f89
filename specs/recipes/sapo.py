import torch
from torch import Tensor


def sapo(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, tau_positive: float, tau_negative: float
) -> Tensor:
    tau = torch.where(advantages > 0, tau_positive, tau_negative)
    ratio = (log_probs - old_log_probs).exp()
    return -advantages * 4 / tau * torch.sigmoid(tau * (ratio - 1))
