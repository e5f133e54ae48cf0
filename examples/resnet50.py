"""Classifies a photograph with ResNet-50, all of whose arithmetic runs on dnnlx.

    pip install ".[examples]"
    python examples/resnet50.py [IMAGE] [--int8]

The first run downloads the weights and labels of microsoft/resnet-50 (100 MB) from Hugging Face.
"""

import argparse
import json
import timeit
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import dnnlx
from dnnlx import Quant, Weights, post

MODEL = "microsoft/resnet-50"
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]) * 255, np.float32([0.229, 0.224, 0.225]) * 255
Network = dict[str, Callable[..., np.ndarray]]  # every array is (N, H, W, C)


@dataclass
class Layer:
    """A convolution with its bias, its residual and its ReLU: one call. The result overwrites the residual."""

    w: Weights
    bias: np.ndarray
    stride: int = 1
    relu: bool = True
    quant: Quant | None = None
    skip_scale: float = 1
    dtype: type = np.float32

    def __call__(self, x: np.ndarray, skip: np.ndarray | None = None) -> np.ndarray:
        post_ops, out = [post.relu()] * self.relu, None
        if skip is not None:
            post_ops, out = [post.sum(self.skip_scale, dtype=skip.dtype), *post_ops], skip.view(self.dtype)
        options = {"stride": self.stride, "padding": self.w.shape[-1] // 2, "layout": "nhwc", "quant": self.quant}
        return dnnlx.conv(x, self.w, self.bias, post_ops=post_ops, dtype=self.dtype, out=out, **options)


def average(x: np.ndarray, quant: Quant | None = None) -> np.ndarray:
    return dnnlx.pool(x, x.shape[1:3], mode="avg", layout="nhwc", quant=quant, dtype=np.float32)


def build(tensors: dict[str, np.ndarray]) -> Network:
    """Folds each batch normalization into the convolution before it."""

    def layer(name: str, stride: int = 1, relu: bool = True) -> Layer:
        gain, shift, mean, variance = (
            tensors[f"{name}.normalization.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        )
        gain = gain / np.sqrt(variance + 1e-5)
        w = tensors[f"{name}.convolution.weight"] * gain[:, None, None, None]
        return Layer(Weights(w), shift - mean * gain, stride, relu)

    network: Network = {"input": np.asarray, "stem": layer("resnet.embedder.embedder", stride=2)}
    network["pool"] = partial(dnnlx.pool, size=3, stride=2, padding=1, layout="nhwc")
    for stage, depth in enumerate((3, 4, 6, 3)):
        for index in range(depth):
            block, stride = f"resnet.encoder.stages.{stage}.layers.{index}", 2 if stage and not index else 1
            if index == 0:
                network[f"{stage}.{index} shortcut"] = layer(f"{block}.shortcut", stride, relu=False)
            network[f"{stage}.{index} reduce"] = layer(f"{block}.layer.0")
            network[f"{stage}.{index} filter"] = layer(f"{block}.layer.1", stride)
            network[f"{stage}.{index} expand"] = layer(f"{block}.layer.2")
    classifier = Weights(tensors["classifier.1.weight"][..., None, None])
    return network | {"average": average, "classifier": Layer(classifier, tensors["classifier.1.bias"], relu=False)}


def forward(network: Network, x: np.ndarray) -> np.ndarray:
    """The logits, as (N, 1, 1, classes)."""
    x = network["pool"](network["stem"](network["input"](x)))
    for block in (name.split()[0] for name in network if name.endswith("expand")):
        skip = network[f"{block} shortcut"](x) if f"{block} shortcut" in network else x
        x = network[f"{block} expand"](network[f"{block} filter"](network[f"{block} reduce"](x)), skip)
    return network["classifier"](network["average"](x))


def scale_of(x: np.ndarray) -> float:
    """Fits x into uint8, or into int8 if it has negative values."""
    return float(np.abs(x).max()) / (127 if x.min() < 0 else 255)


def quantize(network: Network, images: np.ndarray) -> Network:
    """Runs `images` through the network to find each layer's range. The classifier stays in float32."""
    inputs = Quant(dst_scale=scale_of(images))
    quantized = network | {"input": lambda x: dnnlx.reorder(x, "nhwc", "nhwc", quant=inputs, dtype=np.int8)}

    def calibrate(name: str, x: np.ndarray, skip: np.ndarray | None = None) -> np.ndarray:
        layer, skip_scale = network[name], 1 if skip is None else scale_of(skip)
        y, w = layer(x, skip), np.asarray(layer.w)
        w_scale = np.abs(w).max(axis=(1, 2, 3)).clip(1e-12) / 127
        quantized[name] = replace(
            layer,
            w=Weights(np.rint(w / w_scale[:, None, None, None]).astype(np.int8)),
            quant=Quant(src_scale=scale_of(x), weight_scale=w_scale, dst_scale=scale_of(y)),
            skip_scale=skip_scale,
            dtype=np.int8 if y.min() < 0 else np.uint8,
        )
        quantized["average"] = partial(average, quant=Quant(src_scale=scale_of(y)))  # the last layer's stays
        return y

    names = [name for name, layer in network.items() if isinstance(layer, Layer) and name != "classifier"]
    forward(network | {name: partial(calibrate, name) for name in names}, images)
    return quantized


def prepare(photograph: np.ndarray) -> np.ndarray:
    """Takes the middle of an RGB photograph to 224 by 224 and normalizes it, in one call."""
    side = max(min(photograph.shape[:2]) * 7 // 8, 1)
    top, left = ((length - side) // 2 for length in photograph.shape[:2])
    middle, normalize = photograph[None, top : top + side, left : left + side], [post.sub(MEAN), post.div(DEVIATION)]
    return dnnlx.resample(
        middle, (224, 224), mode="cubic", antialias=True, layout="nhwc", post_ops=normalize, dtype="f4"
    )


def calibration_images() -> np.ndarray:
    return np.concatenate(
        [prepare(load()) for load in (skimage.data.astronaut, skimage.data.coffee, skimage.data.rocket)]
    )


def download() -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors, and the label of each class."""
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    return load_file(hf_hub_download(MODEL, "model.safetensors")), config["id2label"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image", nargs="?", help="default: scikit-image's cat")
    parser.add_argument("--int8", action="store_true", help="calibrate on three other photographs, and run quantized")
    args = parser.parse_args(argv)
    try:
        photograph = ImageOps.exif_transpose(Image.open(args.image)).convert("RGB") if args.image else None
    except OSError as error:
        parser.error(f"cannot read the image: {error}")
    x = prepare(np.asarray(photograph) if photograph else skimage.data.chelsea())

    tensors, labels = download()
    network = quantize(build(tensors), calibration_images()) if args.int8 else build(tensors)
    logits = forward(network, x).ravel()
    odds = np.exp(logits - logits.max())
    for best in np.argsort(-logits)[:5]:
        print(f"{odds[best] / odds.sum():6.1%}  {labels[str(best)]}")
    seconds = min(timeit.repeat(partial(forward, network, x), number=1, repeat=10))
    print(f"{seconds * 1e3:.1f} ms an image in {'int8' if args.int8 else 'float32'}, on {dnnlx.isa()}")


if __name__ == "__main__":
    main()
