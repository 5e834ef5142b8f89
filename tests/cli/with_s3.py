"""The body of test_s3.py, which runs in a network namespace of its own."""

import gzip
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import s3fs

from tests.support.commands import DISTRL, set_flags, wait_until
from tests.support.runs import results

SETTINGS = set_flags("questions.path=s3://bucket/data", "tiny_grpo.steps=6", "tiny_grpo.checkpoint.every=2")


def gate(marker, reached):
    """A way to the server that stops for good in the middle of the first upload whose request has the marker."""

    def pump(source, target):
        with suppress(OSError):
            while content := source.recv(2**16):
                if content.startswith(b"PUT") and marker in content.split(b"\r\n")[0]:
                    target.sendall(content)
                    target.sendall((rest := source.recv(2**16))[: len(rest) // 2])
                    reached.set()
                    while source.recv(2**20):
                        pass
                    break
                target.sendall(content)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def accept():
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", 8333))
            for pair in (ends, ends[::-1]):
                threading.Thread(target=pump, args=pair, daemon=True).start()

    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=accept, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def main(spec, folder):
    def start(machine, *arguments, **env):
        env = os.environ | {"DISTRL_CACHE": str(folder / machine)} | env
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([DISTRL, *map(str, arguments)], env=env, cwd=folder, **pipes)

    def distrl(machine, *arguments, code=0, **env):
        said = (process := start(machine, *arguments, **env)).communicate()[0]
        assert process.returncode == code, said
        return said

    def metrics(run):
        return results(map(json.loads, store.cat_file(f"bucket/{run}/metrics.jsonl").splitlines()))

    def has_bucket():
        with suppress(Exception):
            store.exists("bucket") or store.mkdir("bucket")
            return store.pipe_file("bucket/data/README.md", b"Questions") or True

    store = s3fs.S3FileSystem(use_listings_cache=False)
    wait_until(has_bucket)
    rows = (spec.parent / "questions.jsonl").read_bytes().splitlines(keepends=True)
    store.pipe({"bucket/data/a.jsonl.gz": gzip.compress(b"".join(rows[:5])), "bucket/data/b.JSONL": b"".join(rows[5:])})
    distrl("a", "run", spec, "--out", "local", *SETTINGS[2:])
    undisturbed = results(map(json.loads, (folder / "local/metrics.jsonl").read_bytes().splitlines()))

    reached, command = threading.Event(), ("run", spec, "--out", "s3://bucket/run", *SETTINGS)
    killed = start("a", *command, AWS_ENDPOINT_URL=gate(b"step-000004/actor/__0_0.distcp", reached))
    wait_until(lambda: reached.is_set() or killed.poll() is not None)
    assert reached.is_set(), killed.communicate()
    killed.kill()
    killed.wait()
    assert not store.exists("bucket/run/checkpoints/step-000004/state.json")
    assert "resuming after step 2" in distrl("b", *command)
    assert metrics("run") == undisturbed
    assert {it.split("/")[3] for it in store.find("bucket/run/checkpoints")} == {"step-000004", "step-000006"}
    assert "already holds step 6" in distrl("a", *command)

    for place, out in (("s3://bucket/run", "from-s3"), ("local", "from-disk")):
        distrl("c", "export", place, "--out", out)
    assert len({(folder / it / "model.safetensors").read_bytes() for it in ("from-s3", "from-disk")}) == 1
    assert "Wrote" in distrl("c", "report", "s3://bucket/run")
    distrl("d", "run", spec, "--from", "s3://bucket/run", "--at", 4, "--out", "s3://bucket/branch", *SETTINGS)
    assert metrics("branch") == undisturbed
    assert "as of step-000006" in distrl("e", "run", spec, "--out", "next", *set_flags("tiny.source=s3://bucket/run"))
    assert "AWS_SECRET_ACCESS_KEY" in distrl("f", *command, code=1, AWS_SECRET_ACCESS_KEY="a-wrong-one")


if __name__ == "__main__":
    scratch = Path(sys.argv[2])
    (scratch / "store").mkdir()
    settings = [f"-dir={scratch}/store", "-ip=127.0.0.1", "-s3", f"-s3.config={scratch}/s3.json", "-volume.max=20"]
    with (scratch / "weed.log").open("w") as log:
        server = subprocess.Popen(["weed", "server", *settings, "-master.volumeSizeLimitMB=64"], stdout=log, stderr=log)
    try:
        main(Path(sys.argv[1]), scratch)
    finally:
        server.kill()
