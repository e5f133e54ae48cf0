"""Where functions keep their primitives. The GIL is the only lock, and eviction only drops a reference."""

from cython.operator cimport dereference
from libc.stdint cimport int64_t
from libcpp.unordered_map cimport unordered_map

import sys
from collections import deque, namedtuple

from . import dnnlx_jit
from .arrays import forget_recycled

CacheInfo = namedtuple("CacheInfo", "hits misses entries bytes max_bytes")

cdef int64_t MAX_BYTES = 32 << 20
cdef int64_t ENTRY_BYTES = 32 << 10  # covers an entry's Python objects, and keeps the count of entries moderate
cdef object entries = deque()  # (key, primitive), oldest first
cdef unordered_map[string, void*] index  # finds them in a third of the time that a dict takes
cdef int64_t hits = 0, misses = 0, held = 0


cdef Primitive cached(string& key):
    global hits
    found = index.find(key)
    if found == index.end():
        return None
    (<Primitive>dereference(found).second).recently_used = True
    hits += 1
    return <Primitive>dereference(found).second


cdef Primitive remember(string& key, Primitive primitive):
    """Keeps a primitive that a function made. The oldest entry goes first, unless it was used since its last turn."""
    global held, misses
    cdef Primitive oldest
    misses += 1
    primitive.desc.post_ops, primitive.desc.quant = (), None  # they would keep the caller's arrays alive
    code_bytes = sum([kernel.code_bytes + 4096 for kernel in primitive.kernels])
    primitive.cached_bytes = ENTRY_BYTES + primitive.table_bytes + code_bytes
    entry = (bytes(key), primitive)
    if not index.count(key):
        entries.append(entry)
        index[key] = <void*>primitive
        held += primitive.cached_bytes
    while held > MAX_BYTES:
        oldest_key, oldest = entry = entries.popleft()
        if oldest.recently_used:
            oldest.recently_used = False
            entries.append(entry)
        else:
            index.erase(<string>oldest_key)
            held -= oldest.cached_bytes
    return primitive


def cache_info():
    """The hits, misses, entries and bytes of the cache in which functions keep their primitives."""
    return CacheInfo(hits, misses, len(entries), held, MAX_BYTES)


def cache_clear():
    """Empties the cache, and frees the memory that was kept from dropped results and for the calling thread."""
    global hits, misses, held
    hits = misses = held = 0
    index.clear()
    entries.clear()
    if gpu := sys.modules.get("dnnlx._gpu"):
        gpu.cache_clear()
    dnnlx_jit.free_spare_memory()
    forget_recycled()
