from torch import Tensor
from torch.nn.functional import logsigmoid


def simpo(log_probs: list[Tensor], beta: float, gamma: float) -> tuple[Tensor, dict[str, Tensor]]:
    chosen, rejected = log_probs
    margin = beta * (chosen.mean() - rejected.mean())
    return -logsigmoid(margin - gamma), {"margin": margin}
