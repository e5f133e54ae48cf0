import zlib

import numpy as np
import pytest


@pytest.fixture
def rng(request):
    """Seeded by the test's name, so that each instruction set meets other cases."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
