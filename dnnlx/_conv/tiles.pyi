from typing import Any

class Tiler:
    def __init__(
        self, problem: Any, window: Any, phase: Any, sizes: Any, forward: Any, integer: bool = False
    ) -> None: ...
