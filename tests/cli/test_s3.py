"""A run that reads from a real S3 server and saves to it. It needs SeaweedFS's `weed`, which conda-forge has."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.namespace import loopback_only
from tests.support.runs import ROOT

pytestmark = pytest.mark.long


def test_a_run_that_is_killed_during_an_upload_resumes_with_the_undisturbed_numbers(task, tmp_path):
    if not shutil.which("weed"):
        pytest.skip("needs `weed`")
    keys = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "only-for-this-test"}
    identity = {"name": "a", "credentials": [dict(zip(("accessKey", "secretKey"), keys.values(), strict=True))]}
    (tmp_path / "s3.json").write_text(
        json.dumps({"identities": [identity | {"actions": ["Admin", "Read", "Write", "List"]}]})
    )
    env = os.environ | keys | {"AWS_ENDPOINT_URL": "http://127.0.0.1:8333", "AWS_EC2_METADATA_DISABLED": "true"}
    command = loopback_only([sys.executable, "-m", "tests.cli.with_s3", task, tmp_path])
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr
