from .panels import Panels

class Packer:
    def __init__(self, panels: Panels) -> None: ...
