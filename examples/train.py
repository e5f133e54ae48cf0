"""Trains a small network on scikit-learn's digits, in bfloat16 with float32 master weights.

    pip install ".[examples]"
    python examples/train.py [--epochs N]

Each layer returns its result and the function that takes a gradient back through it. Arrays are (N, H, W, C).
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from ml_dtypes import bfloat16
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import dnnlx
from dnnlx import post

BATCH, RATE, MOMENTUM = 32, 0.03, 0.9
SHAPES = [(16, 1, 3, 3), (32, 16, 3, 3), (64, 32, 3, 3), (10, 64, 4, 4)]
Backward = Callable[[np.ndarray], np.ndarray]


class Conv:
    """Holds float32 weights, and moves them as soon as its gradient is known. All but the last have a ReLU."""

    def __init__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> None:
        self.first, self.last, self.rate = shape == SHAPES[0], shape == SHAPES[-1], RATE
        self.w = rng.standard_normal(shape, np.float32) * (2 / np.prod(shape[1:]).item()) ** 0.5
        self.bias = np.zeros(shape[0], np.float32)
        self.velocities = np.zeros_like(self.w), np.zeros_like(self.bias)

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, Backward]:
        w = dnnlx.reorder(self.w, "nchw", "nchw", dtype=bfloat16)
        options = {"padding": "valid" if self.last else "same", "layout": "nhwc"}

        def backward(dy: np.ndarray) -> np.ndarray:
            gradients = dnnlx.conv_backward_weights(x, dy, w.shape, **options)
            for value, velocity, gradient in zip((self.w, self.bias), self.velocities, gradients, strict=True):
                velocity *= MOMENTUM
                velocity += gradient
                value -= self.rate * velocity
            return dy if self.first else dnnlx.conv_backward_data(dy, w, x.shape, **options)

        return dnnlx.conv(x, w, self.bias, post_ops=[] if self.last else [post.relu()], **options), backward


# These two follow a ReLU, and fuse its gradient into their own.
def upsample(x: np.ndarray) -> tuple[np.ndarray, Backward]:
    backward = partial(dnnlx.resample_backward, size=x.shape[1:3], layout="nhwc", post_ops=[post.relu_backward(x)])
    return dnnlx.resample(x, scale=2, layout="nhwc"), backward


def pool(x: np.ndarray) -> tuple[np.ndarray, Backward]:
    backward = partial(dnnlx.pool_backward, x, size=2, layout="nhwc", post_ops=[post.relu_backward(x)])
    return dnnlx.pool(x, 2, layout="nhwc"), backward


def lrn(x: np.ndarray) -> tuple[np.ndarray, Backward]:
    return dnnlx.lrn(x, alpha=0.1, layout="nhwc"), partial(dnnlx.lrn_backward, x, alpha=0.1, layout="nhwc")


class Network:
    def __init__(self, rng: np.random.Generator) -> None:
        a, b, c, d = self.convs = [Conv(rng, shape) for shape in SHAPES]
        self.layers = [a, upsample, b, pool, lrn, c, pool, d]

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, list[Backward]]:
        tape = []
        for layer in self.layers:
            x, backward = layer(x)
            tape.append(backward)
        return x.reshape(len(x), -1).astype(np.float32), tape

    def step(self, x: np.ndarray, labels: np.ndarray) -> float:
        """One step of gradient descent on the cross-entropy, which it returns."""
        logits, tape = self.forward(x)
        odds, right = np.exp(logits - logits.max(1, keepdims=True)), (np.arange(len(x)), labels)
        gradient = odds / odds.sum(1, keepdims=True)
        loss = -np.log(gradient[right]).mean()
        gradient[right] -= 1
        gradient = (gradient / len(x)).astype(bfloat16)[:, None, None]
        for backward in reversed(tape):
            gradient = backward(gradient)
        return float(loss)


def digits() -> list[np.ndarray]:
    """The training images, the held-out images, and the labels of each."""
    data = load_digits()
    images = (data.images[..., None] / 8 - 0.6).astype(bfloat16)
    return train_test_split(images, data.target, test_size=0.25, random_state=0, stratify=data.target)


def train(epochs: int, seed: int = 0) -> float:
    """Returns the accuracy on held-out images."""
    rng, (images, held_out, labels, answers) = np.random.default_rng(seed), digits()
    network, each = Network(rng), len(images) // BATCH
    batches = np.concatenate([rng.permutation(len(images))[: each * BATCH].reshape(each, -1) for _ in range(epochs)])
    progress = tqdm(batches, unit="step")
    for done, batch in enumerate(progress):
        for conv in network.convs:
            conv.rate = RATE * min((done + 1) / 20, 1 - done / len(batches))  # a short rise and a long fall
        progress.set_postfix(loss=f"{network.step(images[batch], labels[batch]):.3f}", refresh=False)
    return float(np.mean(network.forward(held_out)[0].argmax(1) == answers))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=20)
    if (epochs := parser.parse_args().epochs) < 1:
        parser.error("--epochs must be positive")
    start = time.perf_counter()
    print(f"{train(epochs):.1%} of the held-out images are right, after {time.perf_counter() - start:.1f} s")
