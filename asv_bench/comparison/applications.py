"""The examples as problems. Each has a method for every peer that can do the same job, and judges its own result."""

import itertools
import runpy
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from benchmarks.problems import Call, Problem, problem, relative_error

from dnnlx import get_num_threads

from .runtimes import in_onnxruntime, in_openvino, onnx_model


@cache
def example(name: str) -> Any:
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / f"examples/{name}.py")))


class Application(Problem):
    shapes = ()


@cache
def resnet_layers() -> dict[str, Any]:
    return example("resnet50").build(example("resnet50").download()[0])


@problem
class ResNet50(Application):
    """Peers get the same folded layers. Their int8 is ONNX Runtime's static quantization, on the same images."""

    batch: int

    def images(self) -> np.ndarray:
        import skimage.data

        return np.repeat(example("resnet50").prepare(skimage.data.chelsea()), self.batch, 0)

    def rebuilt(self, convolution: Any, ends: dict[str, Any], x: Any) -> Call:
        """The example's network with another library's layers."""
        layers = {name: ends.get(name) or convolution(layer) for name, layer in resnet_layers().items()}
        return partial(example("resnet50").forward, layers, x)

    def call(self) -> Call:
        resnet, network = example("resnet50"), resnet_layers()
        network = resnet.quantize(network, resnet.calibration_images()) if self.dtype == "u8" else network
        return partial(resnet.forward, network, self.images())

    def in_pytorch(self) -> Call:
        import torch
        from torch.nn import functional

        def convolution(layer: Any) -> Any:
            w = torch.tensor(np.asarray(layer.w)).contiguous(memory_format=torch.channels_last)
            return partial(apply, layer, w, torch.tensor(layer.bias))

        def apply(layer: Any, w: Any, bias: Any, x: Any, skip: Any = None) -> Any:
            y = functional.conv2d(x, w, bias, layer.stride, w.shape[-1] // 2)
            y = y if skip is None else y.add_(skip)
            return y.relu_() if layer.relu else y

        ends = {
            "input": lambda x: torch.from_numpy(x).permute(0, 3, 1, 2),
            "pool": partial(functional.max_pool2d, kernel_size=3, stride=2, padding=1),
            "average": lambda x: x.mean((2, 3), keepdim=True),
        }
        return self.rebuilt(convolution, ends, self.images())

    def onnx(self) -> tuple[bytes, np.ndarray]:
        from onnx.helper import make_node

        nodes, constants, names = [], {}, (f"t{number}" for number in itertools.count())

        def node(operator: str, *inputs: Any, **attributes: Any) -> str:
            named = [value if isinstance(value, str) else next(names) for value in inputs]
            constants.update({name: value for name, value in zip(named, inputs, strict=True) if name is not value})
            nodes.append(make_node(operator, named, [next(names)], **attributes))
            return nodes[-1].output[0]

        def convolution(layer: Any, x: str, skip: str | None = None) -> str:
            y = node("Conv", x, layer.w, layer.bias, strides=[layer.stride] * 2, pads=[layer.w.shape[-1] // 2] * 4)
            y = y if skip is None else node("Add", y, skip)
            return node("Relu", y) if layer.relu else y

        pool = partial(node, "MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        ends = {"input": str, "pool": pool, "average": partial(node, "GlobalAveragePool")}
        self.rebuilt(lambda layer: partial(convolution, layer), ends, "x")()
        nodes[-1].output[0] = "y"
        x = np.ascontiguousarray(self.images().transpose(0, 3, 1, 2))
        model = onnx_model(nodes, constants, x)
        return quantized(model, x.shape) if self.dtype == "u8" else model, x

    def pytorch(self) -> Iterator[Call]:
        if self.dtype == "f32":
            yield self.in_pytorch()

    def onnxruntime(self) -> Iterator[Call]:
        yield in_onnxruntime(*self.onnx())

    def openvino(self) -> Iterator[Call]:
        yield in_openvino(*self.onnx())

    def is_right(self) -> bool:
        ours, theirs = self.call()().reshape(self.batch, -1), self.in_pytorch()().numpy().reshape(self.batch, -1)
        same_class = np.array_equal(ours.argmax(1), theirs.argmax(1))
        return same_class and bool(self.dtype == "u8" or np.abs(ours - theirs).max() <= 1e-3)


def quantized(model: bytes, shape: tuple[int, ...]) -> bytes:
    import onnx
    from onnxruntime import quantization

    images = example("resnet50").calibration_images().transpose(0, 3, 1, 2)
    batches = ({"x": np.broadcast_to(image, shape).copy()} for image in images)
    reader = SimpleNamespace(get_next=partial(next, batches, None))
    with tempfile.TemporaryDirectory() as folder:
        file, options = (
            Path(folder, "int8.onnx"),
            {"per_channel": True, "activation_type": quantization.QuantType.QUInt8},
        )
        quantization.quant_pre_process(onnx.load_from_string(model), file, skip_symbolic_shape=True)
        quantization.quantize_static(file, file, reader, **options)
        return file.read_bytes()


@problem
class TrainingStep(Application):
    """PyTorch runs the same network and optimizer in float32 and under bfloat16 autocast."""

    def batch(self) -> tuple[np.ndarray, np.ndarray]:
        images, _, labels, _ = example("train").digits()
        return images[: example("train").BATCH], labels[: example("train").BATCH]

    def network(self) -> Any:
        """With a rate so low that repeating one batch does not drive the gradients to zero."""
        network = example("train").Network(np.random.default_rng(0))
        for conv in network.convs:
            conv.rate = 1e-4
        return network

    def call(self) -> Call:
        return partial(self.network().step, *self.batch())

    def in_pytorch(self, narrow: bool) -> Call:
        import torch
        from torch import nn

        (x, labels), ours = self.batch(), self.network().convs
        a, b, c, d = convs = [nn.Conv2d(*conv.w.shape[1::-1], conv.w.shape[2], padding=1 - conv.last) for conv in ours]
        for theirs, conv in zip(convs, ours, strict=True):
            theirs.load_state_dict({"weight": torch.tensor(conv.w), "bias": torch.tensor(conv.bias)})
        relu, pool, upsample = nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear")
        layers = a, relu, upsample, b, relu, pool, nn.LocalResponseNorm(5, 0.1), c, relu, pool, d, nn.Flatten()
        network = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(network.parameters(), ours[0].rate, example("train").MOMENTUM, fused=True)
        x, labels = torch.from_numpy(x.astype("f")).permute(0, 3, 1, 2), torch.from_numpy(labels)

        def step() -> float:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=narrow):
                loss = nn.functional.cross_entropy(network(x), labels)
            loss.backward()
            optimizer.step()
            return loss.item()

        return step

    def pytorch(self) -> Iterator[Call]:
        yield from map(self.in_pytorch, (False, True))

    def is_right(self) -> bool:
        """The losses of the first steps agree."""
        ours, theirs = ([step() for _ in range(30)] for step in (self.call(), self.in_pytorch(False)))
        return relative_error(np.array(ours), np.array(theirs)) < 0.01


@problem
class Imaging(Application):
    """`job` is scan, labels, gabor or blur."""

    job: str

    def arguments(self) -> tuple[np.ndarray, Any]:
        import skimage.data

        imaging = example("imaging")
        if self.job == "gabor":
            return skimage.data.camera().astype(np.float32), imaging.gabor_bank()
        if self.job == "blur":
            return skimage.data.astronaut(), imaging.gaussian(3)
        return imaging.phantom()[self.job == "labels"], (192, 192, 192)

    def call(self) -> Call:
        name = {"scan": "resample_scan", "labels": "resample_labels", "gabor": "filter_bank", "blur": "blur"}[self.job]
        return partial(getattr(example("imaging"), name), *self.arguments())

    def scipy(self) -> Iterator[Call]:
        """The first way is the exact one."""
        from scipy import fft, ndimage, signal

        x, other = self.arguments()
        if self.job == "gabor":
            yield lambda: np.abs([ndimage.correlate(x, w, mode="mirror") for w in other])
            flipped, pad = other[:, ::-1, ::-1], partial(np.pad, x, other.shape[1] // 2, "reflect")
            with fft.set_workers(get_num_threads()):
                for convolve in (signal.fftconvolve, signal.oaconvolve):
                    yield lambda convolve=convolve: np.abs(convolve(pad()[None], flipped, "valid", axes=(1, 2)))
        elif self.job == "blur":
            along = partial(ndimage.correlate1d, weights=other, mode="mirror")
            yield lambda: along(along(x, axis=0, output="f4"), axis=1)
        else:
            zoom, order = np.divide(other, x.shape), int(self.job == "scan")
            yield partial(ndimage.zoom, x, zoom, order=order, mode="nearest", grid_mode=True)

    def opencv(self) -> Iterator[Call]:
        import cv2

        cv2.setNumThreads(get_num_threads())
        x, other = self.arguments()
        if self.job == "gabor":
            yield lambda: [np.abs(cv2.filter2D(x, -1, w)) for w in other]
        elif self.job == "blur":
            yield partial(cv2.sepFilter2D, x, -1, other, other)
            yield partial(cv2.GaussianBlur, x, (len(other),) * 2, 3)
        else:  # it has no 3-D resize: each slice, and then the stack of flattened slices
            resize = partial(
                cv2.resize, interpolation=cv2.INTER_LINEAR if self.job == "scan" else cv2.INTER_NEAREST_EXACT
            )
            depth, height, width = other
            yield lambda: resize(np.stack([resize(s, (width, height)).ravel() for s in x]), (height * width, depth))

    def is_right(self) -> bool:
        ours, theirs = self.call()(), next(self.scipy())()
        if self.job == "labels":  # where a centre falls exactly between two cells, SciPy's choice is its rounding's
            return bool(np.mean(ours != theirs) < 0.01)
        if self.job == "gabor":
            return relative_error(ours, theirs) <= 2e-5
        return bool(np.abs(ours - theirs.astype("f8")).max() <= (1 if self.job == "scan" else 0.501))


FAMILIES: dict[str, list[Problem]] = {
    "resnet50-f32": [ResNet50(1), ResNet50(8)],
    "resnet50-int8": [ResNet50(1, dtype="u8"), ResNet50(8, dtype="u8")],
    "training": [TrainingStep(dtype="bf16")],
    "imaging": [Imaging(job) for job in ("scan", "labels", "gabor", "blur")],
}
