import os

import numpy as np
import pytest

for name in ("huggingface_hub", "safetensors", "skimage", "sklearn", "tqdm"):
    pytest.importorskip(name)

import imaging
import resnet50
import train
from PIL import Image
from scipy import ndimage


def narrow_resnet(rng, width=4):
    """Random tensors with ResNet-50's names and depth."""
    tensors = {}

    def add(name, oc, ic, k, gain=1):
        tensors[f"{name}.convolution.weight"] = rng.normal(0, (2 / ic / k / k) ** 0.5, (oc, ic, k, k))
        for part, mean in {"weight": gain, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            tensors[f"{name}.normalization.{part}"] = mean + rng.uniform(-0.1, 0.1, oc)

    add("resnet.embedder.embedder", channels := width, 3, 7)
    for stage, depth in enumerate((3, 4, 6, 3)):
        for index in range(depth):
            block, inner = f"resnet.encoder.stages.{stage}.layers.{index}", width << stage
            if index == 0:
                add(f"{block}.shortcut", 4 * inner, channels, 1)
            add(f"{block}.layer.0", inner, channels, 1)
            add(f"{block}.layer.1", inner, inner, 3)
            add(f"{block}.layer.2", channels := 4 * inner, inner, 1, gain=0.3)
    tensors |= {"classifier.1.weight": rng.normal(0, 0.1, (10, channels)), "classifier.1.bias": rng.normal(size=10)}
    return {name: value.astype("f4") for name, value in tensors.items()}


def logits_by_pytorch(tensors, images):
    """From the tensors as they come, with nothing folded."""
    torch = pytest.importorskip("torch")
    f, t = torch.nn.functional, {name: torch.tensor(value) for name, value in tensors.items()}

    def layer(x, name, stride=1):
        w = t[f"{name}.convolution.weight"]
        statistics = (t[f"{name}.normalization.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return f.batch_norm(f.conv2d(x, w, None, stride, w.shape[-1] // 2), *statistics)

    x = f.max_pool2d(layer(torch.tensor(images).permute(0, 3, 1, 2), "resnet.embedder.embedder", 2).relu(), 3, 2, 1)
    for stage, (depth, stride) in enumerate([(3, 1), (4, 2), (6, 2), (3, 2)]):
        for index in range(depth):
            block = f"resnet.encoder.stages.{stage}.layers.{index}"
            y = layer(layer(x, f"{block}.layer.0").relu(), f"{block}.layer.1", 1 if index else stride).relu()
            x = (layer(y, f"{block}.layer.2") + (x if index else layer(x, f"{block}.shortcut", stride))).relu()
    return f.linear(x.mean((2, 3)), t["classifier.1.weight"], t["classifier.1.bias"]).numpy()


def test_a_narrow_resnet_agrees_with_pytorch_in_float32_and_int8():
    rng = np.random.default_rng(0)
    tensors, images = narrow_resnet(rng), rng.standard_normal((2, 64, 48, 3), np.float32)
    network, expected = resnet50.build(tensors), logits_by_pytorch(tensors, images)
    np.testing.assert_allclose(resnet50.forward(network, images)[:, 0, 0], expected, rtol=0, atol=1e-4)
    quantized = resnet50.quantize(network, images)
    assert quantized["2.3 filter"].w.dtype == np.int8
    assert np.abs(resnet50.forward(quantized, images)[:, 0, 0] - expected).max() < 0.05 * np.abs(expected).max()


@pytest.mark.skipif("CI" not in os.environ, reason="downloads 100 MB; set CI=1 to run it")
def test_resnet50_sees_the_cat(capsys):
    tensors, x = resnet50.download()[0], resnet50.prepare(resnet50.skimage.data.chelsea())
    logits = resnet50.forward(resnet50.build(tensors), x)[:, 0, 0]
    np.testing.assert_allclose(logits, logits_by_pytorch(tensors, x), rtol=0, atol=1e-3)
    for argv in ([], ["--int8"]):
        resnet50.main(argv)
        assert capsys.readouterr().out.splitlines()[0].endswith("Egyptian cat")


def test_a_photograph_is_prepared_as_pillow_would():
    photograph = resnet50.skimage.data.astronaut()
    middle = Image.fromarray(photograph[32:480, 32:480, 1].astype("f4")).resize((224, 224), Image.Resampling.BICUBIC)
    np.testing.assert_allclose(
        resnet50.prepare(photograph)[0, ..., 1], (np.array(middle) / 255 - 0.456) / 0.224, atol=1e-4
    )


def test_a_file_that_is_no_image_is_named(capsys):
    with pytest.raises(SystemExit):
        resnet50.main([__file__])
    assert "test_examples.py" in capsys.readouterr().err


def test_imaging_agrees_with_scipy():
    (scan, labels), size = imaging.phantom((7, 21, 19)), (15, 13, 27)
    zoom = {"zoom": np.divide(size, scan.shape), "mode": "nearest", "grid_mode": True}
    assert np.abs(imaging.resample_scan(scan, size) - ndimage.zoom(scan * 1.0, order=1, **zoom)).max() <= 0.501
    np.testing.assert_array_equal(imaging.resample_labels(labels, size), ndimage.zoom(labels, order=0, **zoom))

    colour, bank, taps = resnet50.skimage.data.astronaut()[:40, :50], imaging.gabor_bank(3), imaging.gaussian(2)
    expected = np.abs([ndimage.correlate(colour[..., 0] * 1.0, w, mode="mirror") for w in bank])
    assert np.abs(imaging.filter_bank(colour[..., 0], bank) - expected).max() <= 2e-5 * expected.max()
    expected = ndimage.gaussian_filter(colour * 1.0, (2, 2, 0), mode="mirror", truncate=3)
    assert np.abs(imaging.blur(colour, taps) - expected).max() <= 0.501


def test_imaging_saves_its_picture(tmp_path):
    imaging.main([str(tmp_path / "picture.png")])
    tiles = np.array(Image.open(tmp_path / "picture.png")).reshape(2, 256, 4, 256, 3)
    assert tiles.std(axis=(1, 3, 4)).min() > 10


def test_training_reaches_97_percent():
    assert train.train(epochs=8) >= 0.97
