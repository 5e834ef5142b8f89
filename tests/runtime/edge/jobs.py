"""What the ranks of both sides run."""

from distrl.runtime.engine.megatron.checkpoint import load_checkpoint, save_checkpoint
from tests.runtime.engine import jobs


def train(side, role, model, rows, steps, folder, resume_from=()):
    """The log-probs before, and each step's norm. Each side saves its part in `folder`."""
    with side.engine(role, model) as engine:
        if resume_from:
            load_checkpoint(engine, *resume_from)
        record = None
        if side.is_edge:
            record = jobs.infer_all(engine, rows), [jobs.step(engine, rows) for _ in range(steps)]
            engine.release()
        else:
            engine.serve()
        save_checkpoint(engine, folder / ("edge" if side.is_edge else "cloud"), 0)
        return record
