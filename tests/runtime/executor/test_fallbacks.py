import json

from distrl.runtime.executor.observer import Observer


class Warnings(Observer):
    def __init__(self):
        self.shown = []

    def warn(self, text):
        self.shown.append(text)


def test_a_run_tells_why_its_reward_fell_back(run, task, tmp_path):
    (tmp_path / "judge.py").write_text("def judged(completion):\n    raise ConnectionError(f'answered {400 + 1}')\n")
    settings, warnings = (f"judge.function={tmp_path / 'judge.py'}:judged", "judge.fallback=0"), Warnings()
    steps = run(task, *settings, out=tmp_path / "run", observer=warnings)
    lines = [json.loads(line) for line in (tmp_path / "run" / "fallbacks.jsonl").read_text().splitlines()]
    assert [(line["step"], line["rows"]) for line in lines] == [(it["step"], it["judge/fallbacks"]) for it in steps]
    (warning,) = [text for text in warnings.shown if "fallback" in text]
    assert all("ConnectionError: answered 401" in text for text in [warning, *(line["detail"] for line in lines)])
