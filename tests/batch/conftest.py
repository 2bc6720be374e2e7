import pytest

from shardfmt.batch import kernel


@pytest.fixture(params=["compiled", "numpy"])
def each_kernel(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(kernel, "compiled", None)
    elif kernel.compiled is None:
        pytest.skip("the kernel was not built")
