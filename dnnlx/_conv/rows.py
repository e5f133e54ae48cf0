"""Direct convolution with the vectors along a row of pixels, which suits few channels and planar data.

brgemm's A is the weights and its B the input.
"""

import math
from collections.abc import Iterator

from .._core import staging
from .._core.cpu import l1_sets
from .._core.dnnlx_jit import PAGE
from .._core.dtypes import BF16, F16, S32
from .._core.kernels import Dot
from .._core.layout import Box
from .._core.sizes import ceil_div, even_part
from .._core.staging import Window
from . import results
from .costs import gemm_cycles, in_parts, packing_cycles, with_moves
from .direct import fitting_box, groups_per_task
from .direct_specs import Detail, make_core
from .request import SHALLOW, Plan, Request

LEAN_PANEL, LEAN_PIXELS = 12, 160
FEW_PLANES = 5
UNALIGNED_ROWS = 1.1  # times as long, where small tiles read taps along a row


def _copy_pays(r: Request, size: int) -> bool:
    """For planes that are read often, and share few sets of the cache, straddle its lines or lie pages apart."""
    p, machine = r.problem, r.machine
    apart = math.gcd(p.src.c_stride * size, machine.l2_bytes // 8)
    if not machine.needs_l1:
        return l1_sets(apart) == 1 and p.oc > 16 and 16 < p.ic <= 128  # more would not stay in L1 anyway
    straddles = apart < 64 and p.ic >= 2 * SHALLOW and p.oc > 16
    crowded = l1_sets(apart) == 1 and p.ic > 8 and p.oc >= 16
    far_apart = p.src.c_stride * size >= PAGE and p.ic >= 2 * SHALLOW and p.oc > 96
    return straddles or crowded or far_apart or (p.ic > 16 and p.oc > 6 and p.ic * apart >= machine.l2_bytes // 4)


def _planes_together(r: Request) -> int:
    """Of the result. With small tiles, few enough for the CPU to follow each, or to keep in L1 if they collide."""
    p = r.problem
    if not r.machine.needs_l1:
        return even_part(p.oc, 96, 6) if p.oc > 96 else p.oc
    collide = p.dst.plane_sets == 1 and p.ic * p.taps < SHALLOW
    light = 2 * SHALLOW <= p.ic * p.taps <= 3 * SHALLOW and p.oc > 96  # a tile of the source stays in L1 for longer
    return min(p.oc, 4 if collide else even_part(p.oc, LEAN_PANEL * (1 + light), 6))


def _is_lean(r: Request, dot: Dot) -> bool:
    """A lean step takes one cache line of B, and less of A."""
    p = r.problem
    return r.machine.needs_l1 and dot == Dot.F32 and p.ic * p.taps > SHALLOW and p.oc > 4


def _widens_planes(r: Request, dot: Dot) -> bool:
    """Whether the kernel should widen 16-bit floats as it loads them, which it does again for each few results."""
    p = r.problem
    pays = p.oc <= 3 * r.lanes and r.machine.has("avx2" if p.taps == 1 else "avx512")
    return pays and dot == Dot.F32 and p.src.dtype in (BF16, F16)


def _groups(r: Request) -> int:
    return groups_per_task(r, _planes_together(r)) if r.problem.src.c_stride == 1 else 1


def _boxes(r: Request, dot: Dot, base: Window) -> Iterator[Box]:
    """The usual one. With few planes of results, staging counts for much, so then also a taller and a longer one."""
    p, panel, pixel_bytes = r.problem, _planes_together(r), r.problem.ic * dot.a_dtype.itemsize * _groups(r)
    per_pixel = p.groups * p.oc / r.lanes * (p.taps * p.ic / 2 + len(p.phases))
    fitting = r.machine.l2_bytes // 2 // (pixel_bytes * math.prod(p.stride) or 1)
    unit = (1, 1, min(2 * base.reach[1] - 1, 5), 4 * r.lanes)
    parts = ceil_div(p.oc, panel) if r.machine.needs_l1 and p.ic <= SHALLOW else 1  # few planes are cheap to read again
    box = fitting_box(r, per_pixel / math.sqrt(p.groups) / parts, pixel_bytes, 1, unit)
    yield r.fit(min(LEAN_PIXELS, fitting), unit) if _is_lean(r, dot) and math.prod(box) < LEAN_PIXELS else box
    if r.machine.needs_l1 and p.oc <= FEW_PLANES and p.ic >= SHALLOW // 2 and base.reach[1] > 1:
        yield r.fit(math.prod(box), (1, 1, 8, 3 * r.lanes))
        yield r.fit(min(4 * p.extent[3], 4 * fitting), (1, 1, 4, 3 * r.lanes))


def _plan(r: Request, dot: Dot, base: Window, box: Box) -> Plan:
    p, phases, size, lean = r.problem, len(r.problem.phases), dot.a_dtype.itemsize, _is_lean(r, dot)
    panel, groups = _planes_together(r), _groups(r)
    needs_padding = p.pads(2) if p.padding_mode == "zeros" else p.pads()  # rows of zeros are skipped
    widens = _widens_planes(r, dot)
    readable = p.src.planar and (p.src.dtype == dot.a_dtype or widens) and p.stride[2] == 1
    as_it_lies, window = readable and not (needs_padding or _copy_pays(r, p.src.dtype.itemsize)), base
    if not as_it_lies:
        window = staging.staged(base, box, dot.a_dtype, p.ic * groups, planar=True, padded=True, strips=phases == 1)
    tile = results.tile(r, box, panel * groups, planar=True)
    k = p.taps / phases * (p.ic + 0.15)
    aligned = p.taps == 1 and window.image.c_stride % r.lanes == 0
    in_l1 = p.ic * (2 if lean else 4) * r.machine.vector_bytes < r.machine.l1_bytes * 0.7
    b_load = (0.5 if aligned else 1) if in_l1 else (0.6 + r.machine.vector_bytes / 36 if aligned else 3.3)
    b_load += 0.7 * (as_it_lies and widens)

    def row_cycles(vectors: int) -> float:
        return 35 + in_parts(
            ceil_div(box[3], r.lanes), vectors, lambda v: gemm_cycles(r, dot, panel, v, k, b_load) - 35
        )

    widest = min(ceil_div(box[3], r.lanes), max((r.machine.registers - 1) // (min(panel, 4) + 1), 1), 2 if lean else 8)
    vectors = min(range(widest, 0, -1), key=row_cycles)
    cycles = row_cycles(vectors) * p.groups * p.oc / panel * phases * r.boxes(box) * math.prod(box[:3])
    cycles *= UNALIGNED_ROWS if r.machine.needs_l1 and p.taps > 1 else 1
    cycles *= 1 + 0.2 * r.machine.spilled(1.5 * p.ic * size * math.prod(box) * math.prod(p.stride)) * (p.oc > panel)
    weight_bytes = p.groups * p.ic * p.oc * p.taps * size
    cycles, packing = cycles + packing_cycles(r, weight_bytes), r.packing(weight_bytes, box)
    detail = Detail(dot, True, vectors, skips_rows=as_it_lies)
    plan = Plan("direct_rows", cycles, box, window, tile, panel, groups, make_core, detail, packing=packing)
    return with_moves(r, plan._replace(looks_ahead=p.src.planar), p.groups / groups)


def candidates(r: Request) -> Iterator[Plan]:
    if r.sums != S32 and not r.skip_padding and r.problem.taps:
        dot, base = r.float_dot, r.problem.in_place()
        yield from (_plan(r, dot, base, box) for box in dict.fromkeys(_boxes(r, dot, base)))
