import numpy as np
from numpy.typing import NDArray

def along(
    x: NDArray[np.float64], size: int, mode: str, align_corners: bool, antialias: bool, backward: bool
) -> NDArray[np.float64]: ...
