"""The tensors of a stage's layers, in bytes for each of a rank's tokens: the mean of what stays, and the worst else."""

from distrl.compiler.cost.base import INDEX_BYTES, norm_bytes
from distrl.compiler.cost.layers import LayerCost, layer_costs
from distrl.compiler.estimate.stages import Stage
from distrl.compiler.estimate.workload import Job
from distrl.compiler.plan.architecture import Architecture
from distrl.compiler.plan.roles import ModelRole


def replayed_bytes(architecture: Architecture, role: ModelRole) -> int:
    """Of one token's experts."""
    return 2 * len(architecture.routed_layers) * architecture.shape.top_k * role.replays_routing


class LayerMemory:
    def __init__(self, job: Job, role: ModelRole, stage: Stage) -> None:
        architecture, rank = job.architecture, job.setting(role, stage.on_edge).rank
        self.role, self.architecture = role, architecture
        self.size, self.kernels, self.on_cpu, self.tp = rank.size, rank.kernels, rank.on_cpu, rank.parallel.tp
        self.costs = layer_costs(architecture, rank, stage.spans if stage.layers else None)
        self.hidden, self.stream = self.costs[0].mixer.hidden, self.costs[0].mixer.stream
        # Rotations, tokens, positions and targets; and what counts and replays the experts.
        self.tables = 2 * self.size * architecture.shape.head_size + 6 * INDEX_BYTES
        self.tables += INDEX_BYTES * architecture.shape.top_k + replayed_bytes(architecture, role)
        self.norm = norm_bytes(self.stream, architecture, rank)
        self._layers = sum(each.times for each in self.costs)

    @property
    def kept(self) -> float:
        """Until the backward pass, under the role's recomputation."""
        recompute = self.role.training.recompute if self.role.training else "none"
        if recompute == "full":
            return self.stream
        return sum(it.times * self._saved(it, recompute == "selective") for it in self.costs) / self._layers

    @property
    def pinned_indices(self) -> float:
        """A mixture's routes, which neither recomputation nor offload takes away."""
        return sum(it.times * it.feed_forward.pinned for it in self.costs) / self._layers

    @property
    def saved(self) -> float:
        return max(map(self._saved, self.costs))

    @property
    def forward(self) -> float:
        """At the worst moment of a pass without gradients, with the stream's tensors of the layers around."""
        return max(map(self.forward_of, self.costs))

    def forward_of(self, layer: LayerCost) -> float:
        return 4 * self.stream + max(layer.mixer.forward, layer.feed_forward.forward)

    def working(self, tokens: float, sizes: tuple[int, int, int, int], backward: bool, alone: bool = False) -> float:
        """In bytes, beyond what is saved. `sizes` are those of a mixer's workspace.

        A layer's tensors are `alone` where they are not among the saved ones.
        """
        most = 0.0
        for layer in self.costs:
            mixer, feed_forward, _ = layer
            workspace = 0.0 if self.on_cpu else mixer.workspace(*sizes, backward)
            if not backward:
                most = max(most, tokens * self.forward_of(layer) + workspace)
                continue
            # The feed-forward has let go of its tensors by the mixer's turn.
            mixing = tokens * (2 * self.stream + self.hidden + mixer.backward - feed_forward.saved) + workspace
            most = max(most, max(tokens * feed_forward.backward, mixing) + tokens * self._saved(layer) * alone)
        return most

    def _saved(self, layer: LayerCost, selectively: bool = False) -> float:
        mixer = layer.mixer.saved_selectively if selectively else layer.mixer.saved
        # Each norm's own tensors, and its output, which the next projection saves.
        total = 2 * (self.norm + self.stream) + mixer + layer.feed_forward.saved
        total += 2 * self.stream * bool(self.role.megatron.get("hidden_dropout"))  # its masks
        return total + (4 * self.size * self.role.lora.rank if self.role.lora else 0)
