import pytest

from .libraries import LIBRARIES, need


@pytest.fixture(params=["opencl", "cuda"])
def device(request):
    need(request.param)
    return request.param


@pytest.fixture(params=LIBRARIES)
def library(request):
    need(LIBRARIES[request.param].device)
    return LIBRARIES[request.param](pytest.importorskip(request.param))


@pytest.fixture
def torch():
    need("cuda")
    return pytest.importorskip("torch")
