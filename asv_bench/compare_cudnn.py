"""Times dnnlx's GPU engines beside cuDNN on one NVIDIA card, and prints Markdown tables of microseconds.

    python asv_bench/compare_cudnn.py [cuda] [channels-first] [opencl] [host]

Needs PyTorch, CuPy, nvidia-cudnn-frontend and dnnlx's two extras. Tensors hold random data, channels-last as a rule.
dnnlx and cuDNN's int8 path apply a scale and a bias for each channel and a ReLU, and store int8; cuDNN's float16 path
only convolves. Before it is timed, each result of dnnlx is checked against PyTorch in float64.
"""

import math
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
import pyopencl.array
import torch

import dnnlx
from dnnlx._gpu import to_host

LAUNCHES, PLANS_TRIED = 20, 4
BYTES_PER_US = 3e6  # a copy on an H100


class Layer(NamedTuple):
    ic: int
    oc: int
    side: int
    kernel: int
    stride: int = 1
    groups: int = 1
    order: torch.memory_format = torch.channels_last

    def __str__(self) -> str:
        window = f"{self.kernel}x{self.kernel}" + f"/{self.stride}" * (self.stride > 1)
        return f"{'depthwise ' * (self.groups > 1)}{window}, {self.ic}→{self.oc} at {self.side}"

    def tensors(self, batch: int, dtype: torch.dtype) -> list[torch.Tensor]:
        """x, w and y."""
        out = -(-self.side // self.stride)
        x, y = (batch, self.ic, self.side, self.side), (batch, self.oc, out, out)
        w = self.oc, self.ic // self.groups, self.kernel, self.kernel
        random = (torch.randint(-9, 10, shape, device="cuda") for shape in (x, w, y))
        return [values.to(dtype, memory_format=self.order) for values in random]

    @property
    def geometry(self) -> dict[str, int]:
        return {"stride": self.stride, "padding": self.kernel // 2, "groups": self.groups}


LAYERS = [
    Layer(3, 64, 224, 7, 2),
    Layer(4, 64, 224, 7, 2),
    Layer(64, 256, 56, 1),
    Layer(64, 64, 56, 3),
    Layer(128, 128, 28, 3),
    Layer(256, 256, 14, 3),
    Layer(256, 256, 28, 3, 2),
    Layer(1024, 256, 14, 1),
    Layer(512, 512, 7, 3),
    Layer(144, 144, 56, 3, groups=144),
    Layer(576, 576, 14, 3, groups=576),
]


def replayed(call: Callable[[], object]) -> float:
    """The median time of a call that works on PyTorch's current stream, in a CUDA graph of LAUNCHES of them."""
    graph, stream, times = torch.cuda.CUDAGraph(), torch.cuda.Stream(), []
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()
        call()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(LAUNCHES):
            call()
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / LAUNCHES)
    return statistics.median(times)


def cudnn_int8(layer: Layer, batch: int) -> float:
    """The best of cuDNN's first plans for the forward pass; infinite if it has none."""
    import cudnn

    types, handle, refusals = cudnn.data_type, cudnn.create_handle(), (cudnn.cudnnGraphNotSupportedError, RuntimeError)
    graph = cudnn.pygraph(
        io_data_type=types.INT8, intermediate_data_type=types.FLOAT, compute_data_type=types.FLOAT, handle=handle
    )
    *inputs, y = layer.tensors(batch, torch.int8)
    inputs += torch.rand(2, 1, layer.oc, 1, 1, device="cuda")

    def form(t: torch.Tensor) -> tuple[list[int], list[int]]:
        return list(t.shape), [t[0].numel(), 1, t.shape[3] * t.shape[1], t.shape[1]]

    nodes = [graph.tensor(*form(t), data_type=types.FLOAT if t.is_floating_point() else types.INT8) for t in inputs]
    steps = {"padding": [layer.kernel // 2] * 2, "stride": [layer.stride] * 2, "dilation": [1, 1]}
    sums = graph.conv_fprop(*nodes[:2], **steps, compute_data_type=types.INT32).set_data_type(types.INT32)
    result = graph.relu(graph.bias(graph.scale(sums, nodes[2]), nodes[3]))
    result.set_output(True).set_data_type(types.INT8).set_dim(form(y)[0]).set_stride(form(y)[1])
    bound = dict(zip((*nodes, result), (*inputs, y), strict=True))

    def run(plan: int, workspace: torch.Tensor) -> None:
        cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
        graph.execute_plan_at_index(bound, workspace, plan, handle=handle)

    times: list[float] = []
    with suppress(*refusals):
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.check_support()
        for plan in range(graph.get_execution_plan_count()):
            if len(times) < PLANS_TRIED:
                with suppress(*refusals):
                    graph.build_plan_at_index(plan)
                    size = graph.get_workspace_size_plan_at_index(plan) + 1
                    times.append(replayed(partial(run, plan, torch.empty(size, dtype=torch.uint8, device="cuda"))))
    return min(times, default=math.inf)


def cudnn_float16(layer: Layer, batch: int, backward: bool) -> float:
    x, w, y = layer.tensors(batch, torch.half)
    geometry = [layer.stride] * 2, [layer.kernel // 2] * 2, [1, 1], False, [0, 0], layer.groups
    if backward:
        return replayed(lambda: torch.ops.aten.convolution_backward(y, x, w, None, *geometry, [True, False, False]))
    return replayed(lambda: torch.convolution(x, w, None, *geometry))


def checked_call(
    layer: Layer, batch: int, backward: bool, move: Callable[[torch.Tensor], Any] = lambda t: t
) -> partial[Any]:
    """dnnlx's warm call, on the arrays that `move` makes of PyTorch's."""
    x, w, y = layer.tensors(batch, torch.int8)
    source, result = (y, x) if backward else (x, y)
    scale, bias = torch.rand(2, result.shape[1], device="cuda")
    scale = (scale + 0.5) / w[0].numel() ** 0.5
    function, shape = (dnnlx.conv_backward_data, [tuple(x.shape)]) if backward else (dnnlx.conv, [])
    epilogue = {"quant": dnnlx.Quant(weight_scale=scale.cpu()), "post_ops": [dnnlx.post.relu()], "out": move(result)}
    call = partial(function, move(source), dnnlx.Weights(w), *shape, move(bias), **layer.geometry, **epilogue)
    if backward:
        sums = torch.nn.grad.conv2d_input(x.shape, w.double(), y.double(), **layer.geometry)
    else:
        sums = torch.nn.functional.conv2d(x.double(), w.double(), **layer.geometry)
    got = call()
    got = got if isinstance(got, torch.Tensor) else torch.from_numpy(to_host(got)).cuda()
    if (got - (sums * scale[:, None, None] + bias[:, None, None]).clamp(0, 127)).abs().max() > 0.501:
        raise AssertionError(f"dnnlx is wrong on {layer}")
    return call


def row(*cells: object) -> None:
    shown = ("none" if cell == math.inf else f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("| " + " | ".join(shown) + " |", flush=True)


def head(title: str, *columns: str, first: str = "Layer") -> None:
    print(f"\n{title}\n")
    row(first, *columns)
    row("---", *["---:"] * len(columns))


def compare_cuda() -> None:
    for batch, backward in ((128, False), (128, True), (1, False)):
        title = f"{'Data gradient' if backward else 'Forward'}, batch {batch}"
        head(title, *["cuDNN int8"] * (not backward), "cuDNN float16", "dnnlx", "Ratio")
        ratios = []
        for layer in LAYERS:
            peers = ([] if backward else [cudnn_int8(layer, batch)]) + [cudnn_float16(layer, batch, backward)]
            ours = replayed(checked_call(layer, batch, backward))
            ratios.append(min(peers) / ours)
            row(layer, *peers, ours, f"{ratios[-1]:.2f}")
        print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")


def compare_channels_first() -> None:
    for backward in (False, True):
        title = f"Channels-first, {'data gradient' if backward else 'forward'}, batch 128"
        head(title, "cuDNN float16", "dnnlx", "Ratio", "Time over channels-last")
        for layer in LAYERS:
            first = layer._replace(order=torch.contiguous_format)
            peer, ours = cudnn_float16(first, 128, backward), replayed(checked_call(first, 128, backward))
            row(layer, peer, ours, f"{peer / ours:.2f}", f"{ours / replayed(checked_call(layer, 128, backward)):.2f}")


def opencl_queue(properties: int = 0) -> Any:
    card = next(d for platform in cl.get_platforms() for d in platform.get_devices() if "NVIDIA" in d.vendor)
    return cl.CommandQueue(cl.Context([card]), properties=properties)


def to_opencl(queue: Any, t: torch.Tensor) -> Any:
    order = np.argsort(t.stride())[::-1].tolist()
    return pyopencl.array.to_device(queue, t.permute(order).cpu().numpy()).transpose(np.argsort(order).tolist())


def compare_opencl() -> None:
    """Against the card's limits: dp4a, 64 of them a cycle on each multiprocessor, and for depthwise, memory."""
    queue = opencl_queue(cl.command_queue_properties.PROFILING_ENABLE)
    products_per_us = 4 * 64 * queue.device.max_compute_units * queue.device.max_clock_frequency

    def by_events(layer: Layer) -> float:
        call = checked_call(layer, 128, False, partial(to_opencl, queue))
        events = [call().events[0] for _ in range(LAUNCHES)]
        queue.finish()
        return float(statistics.median(event.profile.end - event.profile.start for event in events)) / 1e3

    head("OpenCL, forward, batch 128", "dnnlx", "Limit", "Share of the limit's speed", "Channels-first")
    for layer in LAYERS:
        x, w, y = (t.numel() for t in layer.tensors(128, torch.int8))
        ours = by_events(layer)
        limit = (x + y) / BYTES_PER_US if layer.groups > 1 else y * w / layer.oc / products_per_us
        row(layer, ours, limit, f"{limit / ours:.2f}", by_events(layer._replace(order=torch.contiguous_format)))


def on_host(call: Callable[[], object], finish: Callable[[], object]) -> float:
    times = []
    for _ in range(41):
        finish()
        start = time.perf_counter()
        for _ in range(200):
            call()
        times.append((time.perf_counter() - start) * 1e6 / 200)
    return statistics.median(times)


def compare_host() -> None:
    """Warm calls, beside the library's own launch of an empty kernel with no arguments."""
    import cupy

    queue = opencl_queue()
    in_cuda = partial(cupy.RawKernel('extern "C" __global__ void empty() {}', "empty"), (1,), (1,), ())
    kernel = cl.Kernel(cl.Program(queue.context, "__kernel void empty() {}").build(), "empty")
    in_opencl = partial(cl.enqueue_nd_range_kernel, queue, kernel, (1,), (1,))
    head("Time on the host", "Forward", "Data gradient", "Empty kernel", first="Arrays")
    for name, move, empty, finish in (
        ("PyTorch", lambda t: t, in_cuda, torch.cuda.synchronize),
        ("CuPy", cupy.from_dlpack, in_cuda, torch.cuda.synchronize),
        ("PyOpenCL", partial(to_opencl, queue), in_opencl, queue.finish),
    ):
        calls = [checked_call(LAYERS[2], 1, backward, move) for backward in (False, True)]
        row(name, *(on_host(call, finish) for call in (*calls, empty)))


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    print(torch.cuda.get_device_name(), "with cuDNN", torch.backends.cudnn.version())
    parts = {
        "cuda": compare_cuda,
        "channels-first": compare_channels_first,
        "opencl": compare_opencl,
        "host": compare_host,
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
