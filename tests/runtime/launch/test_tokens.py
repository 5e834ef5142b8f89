"""Joining a cluster without its token."""

import sys

import pytest

from tests.support.ray_cluster import RayNode, ray_cluster

pytestmark = pytest.mark.slow

JOIN = """
import sys
from distrl.runtime import connect
from distrl.runtime.errors import RunError
try:
    connect(sys.argv[1]).close()
    print("joined")
except RunError as error:
    print(error)
"""
WRONG = "5e" * 32


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster(RayNode("10.0.0.1")) as started:
        yield started


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([], "joined"),
        (["--unset=RAY_AUTH_TOKEN_PATH"], "there is no token here"),
        ([f"RAY_AUTH_TOKEN={WRONG}"], "it does not accept the token from RAY_AUTH_TOKEN."),
        (["RAY_AUTH_TOKEN_PATH=/no/such/file"], "RAY_AUTH_TOKEN_PATH gives no token"),
        (["RAY_AUTH_MODE=disabled"], "it wants a token, but RAY_AUTH_MODE is `disabled`"),
    ],
)
def test_the_error_says_what_is_wrong_with_the_token(cluster, tmp_path, settings, message):
    done = cluster.run(["env", *settings, f"HOME={tmp_path}", sys.executable, "-c", JOIN, cluster.address], timeout=90)
    assert message in done.stdout, done.stderr
    assert WRONG not in done.stdout + done.stderr
