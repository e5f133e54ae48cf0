from typing import Any

from .cores import Core

class WinogradCore(Core):
    def __init__(self, *arguments: Any) -> None: ...
