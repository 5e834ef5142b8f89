import pytest


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    from tests.support.tiny_task import write_task

    return write_task(tmp_path_factory.mktemp("task"))


@pytest.fixture(scope="session")
def chat_task(tmp_path_factory):
    from tests.support.chat_task import write_chat_task

    return write_chat_task(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISTRL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
