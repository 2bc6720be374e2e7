import pytest

from shardfmt.batch import kernel
from shardfmt.plan import packing


@pytest.fixture(params=["compiled", "numpy"])
def each_kernel(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(kernel, "compiled", None)
        monkeypatch.setattr(packing, "compiled", None)
    elif kernel.compiled is None:
        pytest.skip("the kernel was not built")
