import re

import pytest
from helpers import run_python

import dnnlx
from dnnlx import _demo
from dnnlx.__main__ import main
from dnnlx.reference import frame


def test_info_tells_what_is_in_use():
    source = "from dnnlx.__main__ import main; main(['info'])"
    printed = run_python(source, DNNLX_MAX_ISA="portable", DNNLX_NUM_THREADS="3")
    assert re.search(r"instruction set +portable", printed)
    assert re.search(r"threads +3", printed)


def test_demo_checks_and_times_every_family(capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    for family in ("conv", "brgemm", "brdgmm", "matmul", "resample", "pool", "lrn", "reorder"):
        assert re.search(rf"(?m)^{family}\b.* (GFLOP|GB)/s +ok$", printed)


def test_demo_fails_on_a_mismatch(capsys, monkeypatch):
    right = frame.ORACLES[dnnlx.Matmul]
    monkeypatch.setitem(frame.ORACLES, dnnlx.Matmul, lambda call: right(call._replace(inputs=([[1.0]], [[1.0]]))))
    monkeypatch.setattr(_demo, "jobs", lambda: [_demo.Job("matmul", lambda: dnnlx.matmul([[2.0]], [[2.0]]), 1)])
    assert main(["demo"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize("argv", [[], ["bench"]])
def test_a_bad_command_shows_the_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "{info,demo}" in capsys.readouterr().err


def test_import_loads_nothing_optional():
    loaded = run_python("import sys, dnnlx; print(*sys.modules)").split()
    assert not {"dnnlx.reference", "dnnlx.dask", "dask", "pyopencl", "cuda", "torch"}.intersection(loaded)
