"""Where functions keep their primitives. The GIL is the only lock, and eviction only drops a reference.

Making a key takes as long as a small kernel, so there is a shortcut: the shapes of two arrays pick one of the recent
calls, and if its options are the same constants, its primitive is asked to repeat it.
"""

cimport numpy as cnp
from cpython.ref cimport Py_XDECREF, Py_XINCREF
from cython.operator cimport dereference
from libc.stdint cimport int64_t, uint64_t
from libcpp.unordered_map cimport unordered_map

from .arrays cimport array_in
from .values cimport as_post_ops, key_values

import sys
from collections import deque, namedtuple

from . import dnnlx_jit
from .recycling import forget_recycled

cnp.import_array()

CacheInfo = namedtuple("CacheInfo", "hits misses entries bytes max_bytes")

cdef int64_t MAX_BYTES = 32 << 20
cdef int64_t ENTRY_BYTES = 32 << 10  # covers an entry's Python objects, and keeps the count of entries moderate
cdef object entries = deque()  # (key, primitive), oldest first
cdef unordered_map[string, void*] index  # finds them in a third of the time that a dict takes
cdef int64_t hits = 0, misses = 0, held = 0


cdef enum:
    RECENT_BITS = 6


cdef struct Recent:
    Ref primitive  # borrowed from the cache, or null
    Ref options[MOST_OPTIONS]  # owned, so that no other object gets their address


cdef Recent recents[1 << RECENT_BITS]


cdef inline uint64_t mixed(uint64_t digest, void* array) noexcept:
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(<cnp.ndarray>array) if array else 0):
        digest = 9 * digest + cnp.PyArray_DIM(<cnp.ndarray>array, axis)
    return digest


cdef inline size_t place_of(src, w) noexcept:
    return mixed(mixed(0, array_in(src)), array_in(w)) * 0x9e3779b97f4a7c15ULL >> (64 - RECENT_BITS)


cdef bint same_integers(a, b) noexcept:
    """Callers make tuples such as `x.shape` anew for each call."""
    cdef Py_ssize_t i
    if type(a) is not tuple or type(b) is not tuple or len(<tuple>a) != len(<tuple>b):
        return type(a) is type(b) is int and a == b
    for i in range(len(<tuple>a)):
        if not same_integers((<tuple>a)[i], (<tuple>b)[i]):
            return False
    return True


cdef object repeat_recent(const Ref* options, int count, src, w, bias, post_ops, out):
    """The call's result, or None if it must go the long way."""
    global hits
    cdef const Recent* recent = &recents[place_of(src, w)]
    cdef string key
    cdef int i
    if recent.primitive == NULL:
        return None
    for i in range(count):
        if options[i] != recent.options[i] and not same_integers(<object>options[i], <object>recent.options[i]):
            return None
    cdef Primitive primitive = <Primitive>recent.primitive
    if type(post_ops) is not tuple or len(<tuple>post_ops) or primitive.desc.values_key.size() > 1:
        post_ops = as_post_ops(post_ops)
        key_values(key, <tuple>post_ops, None)
        if key != primitive.desc.values_key:
            return None
    if (result := primitive.repeat(src, w, bias, <tuple>post_ops, out)) is not None:
        primitive.recently_used = True
        hits += 1
    return result


cdef bint is_constant(value) noexcept:
    if type(value) is not tuple:
        return value is None or type(value) is int or type(value) is str or type(value) is float or (
            type(value) is type or isinstance(value, cnp.dtype)
        )
    for item in <tuple>value:
        if not is_constant(item):
            return False
    return True


cdef int note_recent(const Ref* options, int count, src, w, Primitive primitive) except -1:
    """After a call that succeeded."""
    cdef Recent* recent = &recents[place_of(src, w)]
    cdef Recent old
    cdef int i
    if not primitive.repeatable or not primitive.cached_bytes:
        return 0
    for i in range(count):
        if options[i] != recent.options[i] and not is_constant(<object>options[i]):
            return 0
    old, recent.primitive = recent[0], <Ref>primitive
    for i in range(count):
        recent.options[i] = options[i]
        Py_XINCREF(options[i])
    for i in range(count):  # last, since that may run Python code
        Py_XDECREF(old.options[i])
    return 0


cdef void release(Primitive primitive) noexcept:
    """Of a primitive that leaves the cache."""
    global held
    cdef int place
    held -= primitive.cached_bytes
    primitive.cached_bytes = 0
    for place in range(1 << RECENT_BITS):
        if recents[place].primitive == <Ref>primitive:
            recents[place].primitive = NULL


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
    entry = (bytes(key), primitive)
    if not index.count(key):
        entries.append(entry)
        index[key] = <void*>primitive
        primitive.cached_bytes = ENTRY_BYTES + primitive.table_bytes + code_bytes
        held += primitive.cached_bytes
    while held > MAX_BYTES:
        oldest_key, oldest = entry = entries.popleft()
        if oldest.recently_used:
            oldest.recently_used = False
            entries.append(entry)
        else:
            index.erase(<string>oldest_key)
            release(oldest)
    return primitive


def cache_info():
    """The hits, misses, entries and bytes of the cache in which functions keep their primitives."""
    return CacheInfo(hits, misses, len(entries), held, MAX_BYTES)


def cache_clear():
    """Empties the cache, and frees the memory that was kept from dropped results and for the calling thread."""
    global hits, misses
    hits = misses = 0
    for _, primitive in entries:
        release(primitive)
    index.clear()
    entries.clear()
    if gpu := sys.modules.get("dnnlx._gpu"):
        gpu.cache_clear()
    dnnlx_jit.free_spare_memory()
    forget_recycled()
