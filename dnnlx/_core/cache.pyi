from typing import NamedTuple

class CacheInfo(NamedTuple):
    hits: int
    misses: int
    entries: int
    bytes: int
    max_bytes: int

def cache_info() -> CacheInfo: ...
def cache_clear() -> None: ...
