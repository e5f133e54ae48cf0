"""What an earlier release pickled opens in this one. A pickle names the modules of its classes, so those cannot move.

`python tests/test_stored.py` writes the file of the installed release.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same

import dnnlx
from dnnlx import post

FOLDER = Path(__file__).parent / "stored"


def ramp(*shape, dtype="f4"):
    return (np.arange(np.prod(shape)) % 7).reshape(shape).astype(dtype)


X, W, A = ramp(1, 2, 4, 4), ramp(2, 2, 1, 1), ramp(2, 3, 3)


def examples():
    """Each kind of primitive, with the arguments of a call."""
    steps = [post.add(ramp(2), scale=2), post.relu(0.5)]
    quantized = {"quant": dnnlx.Quant(0.5, 1, ramp(2) + 1, dst_scale=2), "post_ops": steps, "dtype": "u1"}
    x, w, conv = X.astype("u1"), dnnlx.Weights(W.astype("i1")), dnnlx.ConvDesc(X, W)
    resample, pool, lrn = dnnlx.ResampleDesc(X, (4, 4), mode="nearest"), dnnlx.PoolDesc(X, 1), dnnlx.LrnDesc(X, 3)
    return [
        (dnnlx.Conv(dnnlx.ConvDesc(x, w, padding=1, **quantized)), (x, w)),
        (dnnlx.ConvBackwardData(conv), (X, W)),
        (dnnlx.ConvBackwardData(dnnlx.ConvTransposeDesc(X, W, stride=2)), (X, W)),
        (dnnlx.ConvBackwardWeights(conv), (X, X)),
        (dnnlx.Matmul(dnnlx.MatmulDesc(A, A)), (A, A)),
        (dnnlx.Brgemm(dnnlx.BrgemmDesc(A, A, hints=dnnlx.BrgemmHints(tile_rows=2))), (A, A)),
        (dnnlx.Brdgmm(dnnlx.BrdgmmDesc(A, A[:, 0])), (A, A[:, 0])),
        (dnnlx.Resample(resample), (X,)),
        (dnnlx.ResampleBackward(resample), (X,)),
        (dnnlx.Pool(pool), (X,)),
        (dnnlx.PoolBackward(pool), (X, X)),
        (dnnlx.Lrn(lrn), (X,)),
        (dnnlx.LrnBackward(lrn), (X, X)),
        (dnnlx.Reorder(dnnlx.ReorderDesc(X, "nchw", "nhwc")), (X,)),
    ]


@pytest.mark.parametrize("release", ["0.1.0"])
def test_primitives_open_and_give_the_same_results(release):
    stored = pickle.loads((FOLDER / f"{release}.pickle").read_bytes())
    for (old, old_arguments), (new, arguments) in zip(stored, examples(), strict=True):
        assert old.desc == new.desc
        results = (
            result if isinstance(result, tuple) else [result] for result in (old(*old_arguments), new(*arguments))
        )
        for pair in zip(*results, strict=True):
            assert_same(*pair)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{dnnlx.__version__}.pickle").write_bytes(pickle.dumps(examples()))
