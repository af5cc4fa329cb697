from tests.support.matrices import method  # noqa: F401
