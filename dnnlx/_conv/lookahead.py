"""The memory that a box covers, which kernels can fetch ahead of its use as they multiply (lookahead.hpp)."""

import math

from .._core import staging
from .._core.dnnlx_jit import RUN_STEPS
from .._core.layout import Box, Image
from .._core.staging import MOST_RUNS, Window
from .problem import Problem
from .request import Packing, Plan, Request

RUN_BYTES = 256  # that could have come while a new run starts
FASTEST_PACE = 16  # lines for every RUN_STEPS, in a forward pass, whose sums may be very light


class Footprint:
    """Of boxes in the tensor that a window reads in place."""

    def __init__(self, base: Window) -> None:
        self.base, self.image = base, base.image
        self.extents: dict[Box, tuple[int, int]] = {}

    def extent(self, box: Box) -> tuple[int, int]:
        """The rows that the box reads, and their pixels."""
        if box not in self.extents:
            axes = zip(box[1:], self.base.stride, self.base.reach, self.image.size, strict=True)
            depth, height, width = (min((count - 1) * stride + reach, size) for count, stride, reach, size in axes)
            self.extents[box] = box[0] * depth * height, width
        return self.extents[box]

    def nbytes(self, box: Box, channels: int) -> int:
        rows, width = self.extent(box)
        return rows * width * channels * self.image.dtype.itemsize

    def run(self, box: Box, channels: int) -> int:
        """How many of the box's bytes are adjacent."""
        image, (rows, width) = self.image, self.extent(box)
        counts = (channels, width, rows // box[0], box[0])
        strides = (image.c_stride, image.strides[2], image.strides[1], image.n_stride)
        run = 1
        for axis in (0, 1, 2, 3) if image.c_stride == 1 else (1, 2, 0, 3):
            run *= counts[axis] if strides[axis] == run else 1
        return run * image.dtype.itemsize

    def ahead(self, box: Box, channels: int) -> int:
        """The box's bytes, if they can be fetched while the one before is multiplied."""
        nbytes = self.nbytes(box, channels)
        return nbytes if nbytes <= MOST_RUNS * self.run(box, channels) and not self.image.blocked else 0


def run_lines(nbytes: float, steps: float, most: int = 4) -> int:
    """For brgemm to fetch so many bytes within so many steps of its tiles."""
    return min(math.ceil(nbytes / 64 / (steps / RUN_STEPS)), most) if nbytes and steps else 0


def run_bytes(nbytes: float, steps: float) -> int:
    """For a depthwise kernel to fetch so many bytes within so many steps, each of which is for one vector."""
    return min(math.ceil(nbytes / steps), 64 * FASTEST_PACE) if steps else 0


def result_window(p: Problem) -> Window:
    return staging.pointwise(p.dst)._replace(stride=p.interleave, reach=p.interleave)


def _stays_fetched(r: Request, image: Image) -> bool:
    """Planes a large power of two apart share few sets of L2, and so push each other out."""
    return image.channels <= 2 * r.machine.lines_held_in_l2(image.c_stride * image.dtype.itemsize)


def fetched(r: Request, plan: Plan) -> tuple[float, float]:
    """What a forward plan fetches for one region, of its own result and of the next one's source.

    In bytes, with those lost at the ends of runs.
    """

    def nbytes(base: Window, channels: int) -> float:
        if not _stays_fetched(r, base.image):
            return 0
        footprint = Footprint(base)
        return footprint.ahead(plan.box, channels) * (1.1 + RUN_BYTES / footprint.run(plan.box, channels))

    p = r.problem
    if not (plan.looks_ahead and r.is_large and p.src.nbytes) or plan.packing == Packing.LATE or r.box:
        return 0, 0
    groups = r.groups(plan)
    return nbytes(result_window(p), groups * p.oc) * (not plan.streams), nbytes(p.in_place(), groups * p.ic)


def pace(r: Request, plan: Plan, steps: float) -> int:
    """The `run_lines` of a forward phase whose tiles take so many steps for one region."""
    return run_lines(sum(fetched(r, plan)) / len(r.problem.phases), steps, FASTEST_PACE)
