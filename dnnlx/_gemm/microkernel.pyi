class Microkernel:
    address: int
    handle: int
    scratch_bytes: int

def get_include() -> str: ...
