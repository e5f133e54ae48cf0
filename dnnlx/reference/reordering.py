"""`reorder`: no sums, only the frame's changes of layout and the epilogue."""

from typing import Any

from .._reorder.driver import Reorder, ReorderDesc
from .frame import Call, Sums, answer, oracle, planes


@oracle(Reorder)
def copied(call: Call) -> Sums:
    desc = call.desc
    return Sums(planes(call.inputs[0], desc.src_layout, desc.channels, desc.src.dtype), desc.dst_layout, exact=True)


def reorder(x: Any, src_layout: str, dst_layout: str, *, out: Any = None, **options: Any) -> Any:
    """As `dnnlx.reorder`."""
    return answer(copied, ReorderDesc(x, src_layout, dst_layout, out=out, **options), x, out=out)
