from tests.runtime.engine.conftest import saved

__all__ = ["saved"]
