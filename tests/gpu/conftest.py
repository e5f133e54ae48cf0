import os

import pytest

from dnnlx import _gpu

from .libraries import LIBRARIES


def need(kind):
    """Skips without such a device, unless DNNLX_TEST_DEVICES (such as "cuda,opencl") says that there is one."""
    if reason := _gpu.devices().get(kind):
        (pytest.fail if kind in os.environ.get("DNNLX_TEST_DEVICES", "") else pytest.skip)(reason)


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
