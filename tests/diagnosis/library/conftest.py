from tests.diagnosis.conftest import _one_thread  # noqa: F401
