from typing import Any

from .cores import DirectCore

class PairedCore(DirectCore): ...

class Pairer:
    def __init__(self, *arguments: Any) -> None: ...
