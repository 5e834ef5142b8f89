"""specs/tiny_sft.dsl gives a plain transformers loop's numbers under every layout."""

import random
from functools import cache
from pathlib import Path

import psutil
import pytest

from distrl.compiler.driver import compile_spec
from tests.runtime.executor.supervised import FAMILIES, TINY_SFT, export_student, numbers_of, plain_loop

pytestmark = pytest.mark.slow


@pytest.fixture(scope="package")
def expected(run, tmp_path_factory):
    """A step that is too small to change a weight leaves the random ones in a checkpoint."""
    initial = {}
    for family, settings in FAMILIES.items():
        folder = tmp_path_factory.mktemp(family)
        run(TINY_SFT, *settings, "student.optimizer.lr=1e-30", "tiny_sft.steps=1", out=folder)
        initial[family] = export_student(folder, folder / "model")

    @cache
    def expected(family, *overrides):
        return pytest.approx(plain_loop(initial[family], *FAMILIES[family], *overrides), rel=1e-4)

    return expected


def settings(devices, layout):
    keys = [pair if pair.split("=")[0] not in _SIZES else f"parallel.{pair}" for pair in layout.split()]
    return [f"main.devices_per_node={devices}", "tiny_sft.checkpoint.final=false", *(f"student.{key}" for key in keys)]


_SIZES = ("dp", "tp", "pp", "vpp", "cp", "ep", "expert_tp", "layers")


def case(devices, family, layout, batch):
    marks = [pytest.mark.devices(devices), *[pytest.mark.long] * (devices > 4)]
    return pytest.param(devices, family, layout, batch, marks=marks)


@pytest.mark.parametrize(
    ("devices", "family", "layout", "batch"),
    [
        *(case(1, family, "", 8) for family in FAMILIES),
        case(4, "llama", "dp=4", 8),
        case(4, "llama", "dp=4 distributed_optimizer=true", 3),
        case(4, "llama", "tp=4", 8),
        case(4, "llama", "pp=4", 3),
        case(4, "llama", "cp=4", 8),
        case(4, "llama", "pp=2 vpp=2", 7),
        case(4, "qwen2", "tp=2 pp=2 layers=[3,1] recompute=full", 7),
        case(4, "qwen3", "tp=2 cp=2 offload=[activations,optimizer]", 7),
        case(4, "gpt2", "cp=2 pp=2 micro_batch=3", 8),
        case(4, "mixtral", "ep=4", 7),
        case(4, "qwen3_moe", "ep=2 tp=2 overlap_grad_reduce=false", 3),
        case(8, "llama", "tp=2 pp=2 vpp=2 distributed_optimizer=true", 7),
        case(8, "qwen2", "tp=2 cp=2", 8),
        case(8, "qwen3", "tp=4 pp=2", 8),
        case(8, "gpt2", "tp=2 pp=2", 3),
        case(8, "mixtral", "tp=2 cp=2 pp=2 ep=4", 8),
        case(8, "qwen3_moe", "tp=2 pp=2 ep=2 expert_tp=2 distributed_optimizer=true", 7),
    ],
)
def test_a_layout_gives_the_plain_numbers(run, expected, devices, family, layout, batch):
    lines = run(TINY_SFT, *FAMILIES[family], *settings(devices, layout), f"noise.batch={batch}")
    assert numbers_of(lines) == expected(family, f"noise.batch={batch}")


def check_drawn_specs(run, expected, devices, seed, count):
    draw = random.Random(seed)
    ran = refused = 0
    while ran < count:
        family = draw.choice(list(FAMILIES))
        data = (f"noise.batch={draw.randint(1, 9)}", f"noise.max_tokens={draw.randint(2, 40)}")
        choices = {
            **dict.fromkeys(["tp", "pp", "cp"], (1, 1, 2, 2, 3, 4)),
            **dict.fromkeys(["vpp", "ep", "expert_tp"], (1, 1, 2)),
            **dict.fromkeys(["distributed_optimizer", "overlap_grad_reduce"], ("true", "false")),
            "micro_batch": (1, 2, 5),
            "recompute": ("none", "selective", "full"),
            "offload": ("[]", "[activations]", "[optimizer]"),
            "park": ("[]", "[weights,optimizer]"),
        }
        layout = " ".join(f"{key}={draw.choice(values)}" for key, values in choices.items())
        overrides = [*FAMILIES[family], *settings(devices, layout), *data]
        if compile_spec(TINY_SFT, overrides).plan is None:
            refused += 1
            continue
        assert numbers_of(run(TINY_SFT, *overrides)) == expected(family, *data), overrides
        ran += 1
    assert refused, "the draws should reach beyond what is legal"


@pytest.mark.devices(4)
def test_every_drawn_spec_that_compiles_runs_and_matches(run, expected):
    check_drawn_specs(run, expected, devices=4, seed=0, count=5)


@pytest.mark.long
@pytest.mark.parametrize("devices", [pytest.param(it, marks=pytest.mark.devices(it)) for it in (2, 4, 6, 8)])
def test_many_more_drawn_specs(run, expected, devices):
    check_drawn_specs(run, expected, devices, seed=devices, count=25)


@pytest.mark.devices(2)
@pytest.mark.parametrize(("family", "layout"), [("llama", "pp=2"), ("mixtral", "ep=2")])
def test_warm_processes_keep_nothing_of_an_earlier_run(run, family, layout):
    """Each gloo group has a thread that wakes every 10 ms, so leaked ones would slow a sweep down to a halt."""

    def groups_after_a_run():
        run(TINY_SFT, *FAMILIES[family], *settings(2, layout), "tiny_sft.steps=1")
        names = (
            name.read_text()
            for process in psutil.Process().children(recursive=True)
            for name in Path(f"/proc/{process.pid}/task").glob("*/comm")
        )
        return sum(name == "gloo_tcp_loop\n" for name in names)

    assert 0 < groups_after_a_run() == groups_after_a_run()
