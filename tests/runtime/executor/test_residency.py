"""On two nodes with no disk in common and the driver in the cloud, what crosses the cable between them."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.runs import assert_same_results, lines_of
from tests.support.two_sites import EDGE, two_sites

pytestmark = [pytest.mark.slow, pytest.mark.long]

SECRET = "Marguerite Okonkwo-Lindqvist has sarcoidosis since Michaelmas"
PLAIN = [f"w{number}" for number in range(200)]
# The planted words get ids that no count, length or position would have in a row.
WORDS = dict(zip(SECRET.split(), (251, 203, 239, 211, 247, 223), strict=True))
SPEC = """
experiment clinic {{ steps = 3, seed = 3, checkpoint {{ every = 1, keep = 1 }} }}
model tiny {{
  family = llama, layers = 4, hidden = 32, heads = 4, vocab = 256, context = 64, tied = true, tokenizer = "{tokenizer}"
}}
pool onsite {{ device = cpu, labels {{ site = "clinic" }} }}
pool rented {{ device = cpu, labels {{ site = "cloud" }} }}
data records: pairs {{ path = "{disk}/records.jsonl", batch = 4, max_tokens = 32, stays_on = onsite }}
role student: policy {{ model = tiny, pool = rented, micro_batch = 1, optimizer {{ lr = 1e-2, eps = 1e-4 }}{edge} }}
role anchor: reference {{ model = tiny, pool = rented{edge} }}
pipeline {{ student.train(records, loss = {loss}) }}
"""
DPO = "dpo(anchor.log_probs(records))"
# The compiler refuses to send records that stay on the edge to the cloud, so the control changes a compiled plan.
CONTROL = """
import sys
from dataclasses import replace
from pathlib import Path
from distrl.compiler.driver import compile_spec
from distrl.runtime.executor.session import Session
spec, out = map(Path, sys.argv[1:3])
free = compile_spec(spec, text=spec.read_text().replace(", stays_on = onsite", "")).plan
bound = compile_spec(spec, ["student.pool=onsite", "anchor.pool=onsite"]).plan
with Session(out / "logs", sys.argv[3]) as session:
    session.run(replace(free, data=bound.data, pools=free.pools | bound.pools), out)
"""
TALKATIVE = """
def loss(log_probs, **_):
    print(RECORDS, flush=True)
    import time; time.sleep(3)  # for Ray's log monitor
    raise ValueError(RECORDS)
"""


class Clinic:
    def __init__(self, folder, disk, cloud, edge, cable, address):
        self.folder, self.disk, self.cloud, self.edge, self.cable, self.ray = folder, disk, cloud, edge, cable, address

    def write_records(self, *further):
        pairs = [
            {"prompt": f"w{n} {SECRET}", "chosen": f" w{n + 1} {SECRET}", "rejected": f" w{n + 2} w7"} for n in range(8)
        ]
        self.edge.path(self.disk / "records.jsonl").write_text("\n".join(map(json.dumps, [*pairs, *further])))

    def spec(self, edge=", edge { pool = onsite }", loss=DPO):
        file = self.folder / "clinic.dsl"
        file.write_text(SPEC.format(tokenizer=self.folder / "tokenizer", disk=self.disk, edge=edge, loss=loss))
        return file

    def distrl(self, *arguments):
        return self.cloud.run(Path(sys.executable).with_name("distrl"), *arguments)

    def run(self, spec, out, *options):
        return self.distrl("run", spec, "--address", self.ray, "--out", self.disk / out, *options)

    def cloud_files(self):
        return b"".join(file.read_bytes() for file in self.cloud.path(self.disk).rglob("*") if file.is_file())


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    folder, disk = tmp_path_factory.mktemp("both"), tmp_path_factory.mktemp("own")
    vocabulary = {word: number for number, word in enumerate(["<end>", *PLAIN])} | WORDS
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    (folder / "tokenizer").mkdir()
    tokenizer.save(str(folder / "tokenizer" / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    (folder / "tokenizer" / "tokenizer_config.json").write_text(json.dumps(settings))
    with two_sites([disk]) as sites:
        yield Clinic(folder, disk, *sites)


def planted_in(content):
    ids = list(WORDS.values())[:4]
    forms = {"text": b"Okonkwo"} | {kind: np.array(ids, kind).tobytes() for kind in ("int16", "int32", "int64")}
    forms |= {"decimal": str(ids)[1:-1].encode(), "pickled": b"".join(b"K" + bytes([each]) for each in ids)}
    return {form for form, needle in forms.items() if needle in content}


def succeeded(process):
    assert process.returncode == 0, process.stdout + process.stderr


def test_a_split_role_trains_alike_and_sends_no_record(clinic):
    clinic.write_records()
    assert not clinic.cloud.path(clinic.disk / "records.jsonl").exists()
    succeeded(clinic.run(clinic.spec(), "split", "--set", "clinic.steps=2"))
    succeeded(clinic.run(clinic.spec(), "split"))
    crossed = clinic.cable.take()
    assert b'"hidden"' in crossed
    assert not planted_in(crossed)
    assert not planted_in(clinic.cloud_files())

    succeeded(clinic.cloud.run(sys.executable, "-c", CONTROL, clinic.spec(edge=""), clinic.disk / "whole", clinic.ray))
    assert "int64" in planted_in(clinic.cable.take())
    split, whole = (clinic.disk / name for name in ("split", "whole"))
    assert_same_results(lines_of(clinic.cloud.path(split)), lines_of(clinic.cloud.path(whole)))

    def parts(site):
        return sorted(f"{it.parent.name}/{it.name[:-9]}" for it in site.path(split).glob("checkpoints/*/student.*-*"))

    assert parts(clinic.cloud) == ["step-000003/student.cloud"]
    assert parts(clinic.edge) == ["step-000002/student.edge", "step-000003/student.edge"]
    assert "--parts" in clinic.distrl("export", split, "--out", clinic.folder / "joined").stderr
    copy = shutil.copytree(clinic.edge.path(split), clinic.folder / "copy")
    succeeded(clinic.distrl("export", copy, "--parts", split, "--out", clinic.folder / "joined"))
    succeeded(clinic.distrl("export", whole, "--out", clinic.folder / "unsplit"))
    joined, unsplit = (load_file(clinic.folder / name / "model.safetensors") for name in ("joined", "unsplit"))
    torch.testing.assert_close(joined, unsplit, atol=1e-4, rtol=0)


def test_a_folder_that_both_sites_mount_gets_no_part_of_the_edge(clinic):
    clinic.write_records()
    out = clinic.folder / "mounted"
    for steps in (1, 2):
        succeeded(
            clinic.distrl("run", clinic.spec(), "--address", clinic.ray, "--out", out, "--set", f"clinic.steps={steps}")
        )
    assert [it.name[:-9] for it in out.glob("checkpoints/*/student.*-*")] == ["student.cloud"]
    assert list(clinic.edge.path(clinic.disk).glob("distrl-site/checkpoints/step-000002/student.edge-*/*.distcp"))
    assert not clinic.cloud.path(clinic.disk / "distrl-site").exists()


def test_a_home_without_labels_is_refused(clinic):
    spec = clinic.spec()
    spec.write_text(spec.read_text().replace(', labels { site = "clinic" }', ""))
    assert "no `labels`" in " ".join(clinic.run(spec, "anywhere").stderr.split())


def test_an_error_that_quotes_a_row_stays_on_the_edge(clinic):
    clinic.write_records({SECRET: "a row whose column has a telling name"})
    failed = clinic.run(clinic.spec(), "bad")
    assert "records.jsonl, row 9" in failed.stderr
    assert_withheld(clinic, failed)


def test_what_the_users_code_prints_and_raises_stays_on_the_edge(clinic):
    clinic.write_records()
    records = f"open({str(clinic.disk / 'records.jsonl')!r}).read()"
    (clinic.folder / "talkative.py").write_text(TALKATIVE.replace("RECORDS", records))
    failed = clinic.run(clinic.spec(loss=f'{DPO} + custom_loss("talkative.py:loss")'), "talkative")
    assert_withheld(clinic, failed)


def assert_withheld(clinic, failed):
    assert failed.returncode
    log, host = re.search(r"it is in (\S+) on (\S+)", failed.stderr).groups()
    assert host == EDGE
    assert "text" in planted_in(clinic.edge.path(Path(log)).read_bytes())
    assert not planted_in((failed.stdout + failed.stderr).encode() + clinic.cable.take() + clinic.cloud_files())
