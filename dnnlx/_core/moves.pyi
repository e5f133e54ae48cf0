from typing import Any

class Source:
    def __init__(self, *arguments: Any) -> None: ...
