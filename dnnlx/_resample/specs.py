"""The spec of each stage's kernel."""

from .._core.dtypes import S16, S32
from .._core.epilogue import Epilogue
from .._core.kernels import EpilogueSpec, ResampleSpec, Spread, plain_store
from .._core.program import lower
from .geometry import D, H, W
from .plan import Plan
from .problem import Problem


def _last_store(p: Problem, epilogue: Epilogue, row_stride: int) -> EpilogueSpec:
    if p.sum_type in (S32, S16):
        return plain_store(p.sum_type, p.dst_type, row_stride)
    store = epilogue.spec(row_stride, channel=Spread.PER_CALL if p.period == 1 else Spread.PER_COLUMN)
    return store._replace(program=lower([])) if p.finite else store


def kernel_spec(p: Problem, plan: Plan, number: int, epilogue: Epilogue) -> ResampleSpec:
    """A kernel sees two axes, as rows and pixels."""
    stage, (pace, paced_by_taps) = plan.stages[number], plan.lookahead.paces[number]
    rows, pixels = (H, W) if W in stage.axes else (D, H)
    taps = [form.taps if axis in stage.axes else 0 for axis, form in enumerate(plan.forms)]
    if number == len(plan.stages) - 1:
        store = _last_store(p, epilogue, stage.dst_strides[rows])
    else:
        store = plain_store(p.sum_type, p.sum_type, stage.dst_strides[rows])
    return ResampleSpec(
        src_type=stage.src_type,
        weighted=p.weighted and bool(stage.axes),
        row_taps=taps[rows],
        pixel_taps=taps[pixels],
        src_row_stride=stage.src_strides[rows] * stage.src_type.itemsize,
        src_pixel_stride=stage.src_strides[pixels] * stage.src_type.itemsize,
        dst_pixel_stride=stage.dst_strides[pixels],
        n=stage.n,
        rows=stage.rows,
        lanes=plan.lanes,
        window=stage.window,
        parts=stage.parts,
        carried=stage.carried,
        pace=pace,
        paced_by_taps=paced_by_taps,
        epilogue=store._replace(stream=stage.streams),
    )
