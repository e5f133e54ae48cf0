"""Resamples a scan and its labels, applies a Gabor bank to a photograph, blurs another, and saves a picture.

pip install ".[examples]"
python examples/imaging.py [PICTURE]
"""

import argparse

import numpy as np
import skimage.data
from PIL import Image

import dnnlx
from dnnlx import post


def phantom(shape: tuple[int, int, int] = (60, 256, 256)) -> tuple[np.ndarray, np.ndarray]:
    """A noisy int16 scan of nested ellipsoids, in Hounsfield units, and its uint8 labels."""
    z, y, x = np.ix_(*(np.linspace(-1, 1, length) for length in shape))
    labels = np.zeros(shape, np.uint8)
    for label, (centre, radius) in enumerate([(0, 0.9), (0, 0.8), (0.3, 0.3)], 1):
        labels[z**2 + (y - centre) ** 2 + (1.25 * x) ** 2 < radius**2] = label
    noise = np.random.default_rng(0).integers(-40, 41, shape, np.int16)
    return np.int16([-1000, 900, 40, 400])[labels] + noise, labels


def resample_scan(scan: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return dnnlx.resample(scan, size)  # stays int16, rounded


def resample_labels(labels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return dnnlx.resample(labels, size, mode="nearest")  # invents no label


def gabor_bank(angles: int = 8, size: int = 15, wavelength: float = 6) -> np.ndarray:
    y, x = np.mgrid[:size, :size] - size // 2
    along = np.array([x * np.cos(angle) + y * np.sin(angle) for angle in np.arange(angles) * np.pi / angles])
    return (np.exp(-(x**2 + y**2) / (size**2 / 12)) * np.sin(2 * np.pi * along / wavelength)).astype(np.float32)


def filter_bank(image: np.ndarray, bank: np.ndarray) -> np.ndarray:
    """The magnitude of each filter's response, as (filters, H, W)."""
    options = {"padding": "same", "padding_mode": "reflect", "layout": "chw"}
    return dnnlx.conv(image[None], bank[:, None], post_ops=[post.abs()], **options)


def gaussian(sigma: float) -> np.ndarray:
    taps = np.exp(-0.5 * (np.arange(-round(3 * sigma), round(3 * sigma) + 1) / sigma) ** 2)
    return (taps / taps.sum()).astype(np.float32)


def blur(image: np.ndarray, taps: np.ndarray) -> np.ndarray:
    """Down the columns and then along the rows of an (H, W, C) image, rounding once."""
    channels = image.shape[-1]
    w = np.tile(taps, (channels, 1, 1, 1))
    options = {"groups": channels, "padding": "same", "padding_mode": "reflect", "layout": "hwc"}
    return dnnlx.conv(dnnlx.conv(image, w.swapaxes(2, 3), **options), w, dtype=image.dtype, **options)


def tile(image: np.ndarray, side: int = 256) -> np.ndarray:
    """Any grey or RGB image as a square of uint8 RGB, stretched to the full range."""
    low, high = float(image.min()), float(image.max())
    stretch = [post.sub(low), post.mul(255 / (high - low))]
    square = dnnlx.resample(
        np.atleast_3d(image), (side, side), antialias=True, layout="hwc", post_ops=stretch, dtype="u1"
    )
    return np.broadcast_to(square, (side, side, 3))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", nargs="?", default="imaging.png", help="default: %(default)s")
    picture = parser.parse_args(argv).picture

    (scan, labels), size = phantom(), (192, 192, 192)
    grey, colour = skimage.data.camera().astype(np.float32), skimage.data.astronaut()
    responses = filter_bank(grey, gabor_bank())
    rows = [
        [scan[:, :, 128], labels[:, :, 128], grey, colour],
        [
            resample_scan(scan, size)[:, :, 96],
            resample_labels(labels, size)[:, :, 96],
            responses.max(0),
            blur(colour, gaussian(3)),
        ],
    ]
    Image.fromarray(np.vstack([np.hstack([tile(image) for image in row]) for row in rows])).save(picture)
    print(f"Saved {picture}: the scan, its labels and two photographs above, and the result for each below")


if __name__ == "__main__":
    main()
