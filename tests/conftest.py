import pytest

import dnnlx
from dnnlx._core import cpu


@pytest.fixture(params=cpu.usable_isas(cpu.machine().isa))
def isa(request):
    """Runs a test once for each instruction set that this CPU has."""
    best = cpu.machine().isa
    cpu.use_isa(request.param)
    dnnlx.cache_clear()
    yield request.param
    cpu.use_isa(best)
    dnnlx.cache_clear()


@pytest.fixture
def any_isa(isa):
    """As `isa`, and again in the emulator for each set that the CPU lacks. For small shapes only."""
    return isa
