from tests.models.conftest import quick_compiles  # noqa: F401
