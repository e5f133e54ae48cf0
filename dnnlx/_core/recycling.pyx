"""Fresh pages cost more than most kernels, so a large result's memory serves again once the caller has dropped it."""

cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.ref cimport _Py_REFCNT
from libc.stdint cimport int64_t

from collections import deque

cnp.import_array()

cdef int64_t MOST_RECYCLED = 64 << 20, RECYCLED_SIZES = 16
cdef int64_t ROOMIEST = 4  # a block serves results down to this fraction of its size, as a network's layers shrink
cdef int64_t MOST_MISSES = 64  # that find no room, after which the blocks are taken to be of some earlier work
cdef list recycled = []  # blocks, in use or not, the smallest first
cdef object recent_sizes = deque(maxlen=RECYCLED_SIZES)
cdef int64_t misses = 0


cdef cnp.ndarray large_block(cnp.npy_intp size):
    """Only a size that was asked for lately is kept, so one-off shapes leave nothing behind."""
    for block in recycled:
        if size <= len(block) <= ROOMIEST * size and is_dropped(block):
            cnp.PyArray_ENABLEFLAGS(block, cnp.NPY_ARRAY_WRITEABLE)
            return block
    block = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, 0)
    if size not in recent_sizes:
        recent_sizes.append(size)
    elif size <= MOST_RECYCLED:
        keep(block)
    return block


cdef inline bint is_dropped(object block) noexcept:
    return _Py_REFCNT(<PyObject*>block) == 2  # the list and the caller's loop


cdef int keep(object new) except -1:
    """Smaller blocks that are idle make room, since the new one can do their work too."""
    global misses
    cdef int64_t room = MOST_RECYCLED - len(new) - sum(map(len, recycled))
    cdef list kept = [new]
    for block in reversed(recycled):
        if room < 0 and len(block) < len(new) and is_dropped(block):
            room += len(block)
        else:
            kept.append(block)
    misses += room < 0
    if room >= 0:
        recycled[:] = sorted(kept, key=len)
    elif misses >= MOST_MISSES:
        recycled[:], misses = [new], 0
    return 0


def forget_recycled():
    recycled.clear()
    recent_sizes.clear()
