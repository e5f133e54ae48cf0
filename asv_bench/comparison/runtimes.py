"""The inference engines, each given a model of one layer with constant weights."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from benchmarks.problems import Call, Conv, Problem

from dnnlx import get_num_threads, isa


def onnx_model(nodes: list[Any], constants: dict[str, Any], x: np.ndarray) -> bytes:
    """A graph from "x" to "y"."""
    from onnx import helper, numpy_helper

    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    ends = [[helper.make_tensor_value_info(name, kind, shape)] for name, shape in (("x", x.shape), ("y", None))]
    values = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "problem", *ends, values)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9).SerializeToString()


def onnx_layer(p: Conv) -> tuple[bytes, np.ndarray]:
    """The model, and its input in the problem's own memory order. Narrow floats are widened beforehand."""
    from onnx.helper import make_node

    x, w, y, bias = p.arrays()
    axes = len(p.size)
    geometry = dict(strides=[p.stride] * axes, pads=p.pad * 2, dilations=[p.dilation] * axes, group=p.groups)
    if p.dtype == "u8":
        operator = "QLinearConv"
        constants = dict(xs=np.float32(1), xz=np.uint8(0), w=w, ws=np.ones(p.oc, "f"), wz=np.zeros(p.oc, np.int8))
        constants |= dict(ys=np.float32(p.scale), yz=np.uint8(0), b=bias.astype(np.int32))
    elif p.step == "fwd":
        operator, x, constants = "Conv", x.astype("f"), dict(w=w.astype("f"), b=bias)
    else:
        operator, x, constants = "ConvTranspose", y.astype("f"), dict(w=w.astype("f"))
        geometry["output_padding"] = p.output_padding
    if not p.last:
        return onnx_model([make_node(operator, ["x", *constants], ["y"], **geometry)], constants, x), x
    nodes = [
        make_node("Transpose", ["x"], ["src"], perm=[0, axes + 1, *range(1, axes + 1)]),
        make_node(operator, ["src", *constants], ["dst"], **geometry),
        make_node("Transpose", ["dst"], ["y"], perm=[0, *range(2, axes + 2), 1]),
    ]
    x = np.moveaxis(x, 1, -1)
    return onnx_model(nodes, constants, x), x


def in_onnxruntime(model: bytes, x: np.ndarray) -> Call:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = get_num_threads(), 3
    return partial(onnxruntime.InferenceSession(model, options).run, None, {"x": x})


def in_openvino(model: bytes, x: np.ndarray, precision: str = "f32") -> Call:
    import openvino

    core = openvino.Core()
    hints = {"INFERENCE_NUM_THREADS": get_num_threads(), "INFERENCE_PRECISION_HINT": precision}
    compiled = core.compile_model(core.read_model(model), "CPU", hints | {"PERFORMANCE_HINT": "LATENCY"})
    return partial(compiled.create_infer_request().infer, x, share_inputs=True, share_outputs=True)


def is_inference(p: Problem) -> bool:
    return isinstance(p, Conv) and p.step != "bwd_w" and p.dtype != "f64"


def onnxruntime(p: Problem) -> Iterator[Call]:
    if is_inference(p):
        yield in_onnxruntime(*onnx_layer(p))


def openvino(p: Problem) -> Iterator[Call]:
    if is_inference(p) and p.dtype != "u8":
        yield in_openvino(*onnx_layer(p))


def ncnn_network(p: Conv, w: np.ndarray, bias: np.ndarray) -> Any:
    import ncnn

    fields = {0: p.oc, 1: p.kernel[1], 11: p.kernel[0], 2: p.dilation, 3: p.stride, 4: p.pad[1], 14: p.pad[0]}
    fields |= {5: 1, 6: w.size, 7: p.groups, 8: int(p.dtype == "u8")}  # has a bias, weights, groups, int8
    weights = [bytes(4), w.astype("f"), bias]
    if p.dtype == "u8":  # the tag of int8, the weights up to a multiple of 4 bytes, the bias, and the scales
        weights = [np.uint32([0xD4B38]), w, bytes(-w.size % 4), bias, np.ones(p.oc + 1, "f")]
    x_hint, y_hint = (f"-23330=4,3,{width},{height},{c}" for _, c, height, width in p.shapes[::2])
    layer = "Convolution" if p.groups == 1 else "ConvolutionDepthWise"
    options = " ".join(f"{key}={value}" for key, value in fields.items())
    net = ncnn.Net()
    net.opt.num_threads = get_num_threads()
    net.opt.use_fp16_storage = net.opt.use_bf16_storage = net.opt.use_fp16_packed = False
    with tempfile.TemporaryDirectory() as folder:
        graph, data = Path(folder, "param"), Path(folder, "bin")
        graph.write_text(f"7767517\n2 2\nInput x 0 1 x {x_hint}\n{layer} c 1 1 x y {y_hint} {options}\n")
        data.write_bytes(b"".join(map(bytes, weights)))
        if net.load_param(str(graph)) or net.load_model(str(data)):
            raise RuntimeError("ncnn refused the model")
    return net


def ncnn(p: Problem) -> Iterator[Call]:
    """It has Winograd kernels, and takes one image a call. On channels-last problems it gets its own packed layout,
    the conversion not counted. Its int8 layer reads and writes float32."""
    import ncnn

    if not is_inference(p) or (p.step, len(p.size)) != ("fwd", 2) or (p.dtype == "u8" and p.groups > 1):
        return
    x, w, _, bias = p.arrays()
    net, planes = ncnn_network(p, w, bias), np.ascontiguousarray(x, "f")

    def infer(images: list[Any]) -> None:
        for image in images:
            with net.create_extractor() as extractor:
                extractor.input("x", image)
                if extractor.extract("y", type=int(p.last))[0]:
                    raise RuntimeError("ncnn failed")

    widest = 16 if "avx512" in isa() or isa() == "amx" else 8
    pack = next(size for size in (widest, 8, 4, 1) if p.ic % size == 0) if p.last else 1
    yield partial(infer, [ncnn.convert_packing(ncnn.Mat(image).clone(), pack, net.opt) for image in planes])
