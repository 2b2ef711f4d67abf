import pytest

from batchwell import kernels


@pytest.fixture(params=["this processor", "portable"])
def compiled(request, monkeypatch):
    """The kernels with each set of instructions, even where the other tests run without them."""
    if not kernels.is_built:
        pytest.skip("no C compiler built the kernels")
    monkeypatch.setattr(kernels, "enabled", True)
    kernels.compiled.use_portable_code(request.param == "portable")
    yield kernels.compiled
    kernels.compiled.use_portable_code(False)
