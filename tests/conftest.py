import signal

import emulator
import pytest

from dnnlx._core import cpu

NATIVE = cpu.usable_isas(cpu.machine().isa)


def pytest_addoption(parser):
    parser.addoption(
        "--emulate",
        choices=("missing", "none", "all"),
        default="missing" if emulator.AVAILABLE else "none",
        help="the instruction sets that tests with the any_isa fixture run in the emulator",
    )


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would the interpreters that the tests of Ctrl-C start.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_generate_tests(metafunc):
    if "any_isa" in metafunc.fixturenames:
        isas = NATIVE if metafunc.config.getoption("emulate") == "none" else cpu.ISAS
        metafunc.parametrize("any_isa", isas, indirect=True)


@pytest.fixture(params=NATIVE)
def isa(request):
    """Runs a test once for each instruction set that this CPU has."""
    with emulator.targeting(request.param):
        yield request.param


@pytest.fixture
def any_isa(request):
    """As `isa`, and again in the emulator for each set that the CPU lacks. For small shapes only."""
    isa, emulate = request.param, request.config.getoption("emulate")
    with emulator.targeting(isa) if emulate == "none" else emulator.running(isa, emulate == "all" or isa not in NATIVE):
        yield isa
