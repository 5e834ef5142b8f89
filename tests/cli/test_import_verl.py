import json
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

SCRIPT = """
DATA=${DATA:-sums.parquet}
python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \\
    data.train_files=$DATA data.val_files=$DATA data.train_batch_size=2 \\
    data.max_prompt_length=64 data.max_response_length=8 \\
    actor_rollout_ref.model.path=Qwen/Qwen2.5-7B-Instruct \\
    actor_rollout_ref.actor.ppo_mini_batch_size=1 actor_rollout_ref.actor.use_kl_loss=True \\
    actor_rollout_ref.rollout.n=4 actor_rollout_ref.rollout.name=vllm \\
    custom_reward_function.path=reward.py \\
    trainer.logger=console trainer.val_before_train=False trainer.test_freq=2 trainer.total_epochs=1 "$@"
"""
REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": (ground_truth in solution_str) - len(solution_str) / 100, "index": extra_info["index"]}
"""


@pytest.mark.long
def test_an_imported_recipe_trains_a_real_model_on_verls_data(tmp_path):
    rows = [
        {
            "prompt": [{"role": "user", "content": f"What is {index} + 2?"}],
            "data_source": "sums",
            "reward_model": {"style": "rule", "ground_truth": str(index + 2)},
            "extra_info": {"index": index},
        }
        for index in range(4)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "sums.parquet")
    (tmp_path / "run.sh").write_text(SCRIPT)
    (tmp_path / "reward.py").write_text(REWARD)
    smaller = ["actor_rollout_ref.model.path=HuggingFaceTB/SmolLM2-135M-Instruct", "trainer.n_gpus_per_node=1"]
    for arguments in (
        ["import", "verl", "run.sh", *smaller, "--device", "cpu", "--out", "spec.dsl"],
        ["run", "--out", "out"],
    ):
        command = [Path(sys.executable).with_name("distrl"), *arguments]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
        assert result.returncode == 0, result.stdout + result.stderr
    steps = [json.loads(line) for line in (tmp_path / "out/metrics.jsonl").read_text().splitlines()]
    assert [(step["step"], "validation" in step) for step in steps] == [(0, True), (1, False), (2, True)]
    assert all(step["actor/grad_norm"] > 0 for step in steps[1:])
    assert steps[2]["actor/kl"] > 0


def test_without_pyarrow_the_rows_go_uncounted(tmp_path):
    keys = "actor_rollout_ref.model.path=Qwen/Qwen2.5-0.5B-Instruct algorithm.adv_estimator=grpo"
    keys += " actor_rollout_ref.rollout.n=4 trainer.total_training_steps=9"
    (tmp_path / "run.sh").write_text(f"python3 -m verl.trainer.main_ppo {keys}")
    program = "import sys; sys.modules['pyarrow'] = None; from distrl.cli.app import main; main()"
    command = [sys.executable, "-c", program, "import", "verl", tmp_path / "run.sh"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "steps = 9" in done.stdout
    assert "cannot be counted here" in " ".join(done.stderr.split())
