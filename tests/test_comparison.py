"""The benchmarks' own logic. Nothing here asserts a speed."""

import json
import math
import os
import signal
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import compare
import pytest
from benchmarks import problems
from benchmarks.problems import Conv, Gemm, Lrn, Pool, Reorder, Resample
from comparison import applications, limits, report, sweep
from comparison.contender import Contender

SMALL = [
    Conv(2, 16, (9, 7), 32, (3, 1), stride=2, blocked=True),
    Conv(2, 4, (9,), 6, (3,), groups=2, dtype="u8", last=False),
    Conv(1, 3, (8, 9), 5, (4, 4), stride=3, step="transpose", plain=True),
    Conv(1, 3, (5, 6, 7), 5, (3, 3, 3), dilation=2, step="bwd_d", dtype="bf16"),
    Gemm(3, 4, 5, 6, dtype="u8"),
    Gemm(3, 4, 5, 6, step="brgemm", dtype="f64"),
    Gemm(3, 4, 5, 1, step="brdgmm"),
    Lrn(1, 9, (4, 5), step="bwd"),
    Pool(1, 3, (8, 9), 3, 2, pad=1, mode="avg", step="bwd"),
    Resample(1, 3, (8, 9), (5, 4), mode="cubic", antialias=True, dtype="s16"),
    Reorder(2, 3, (4, 5), last=False),
]


def test_a_sweep_is_repeatable_and_a_narrow_one_is_part_of_it():
    full = sweep.draw(5, list(sweep.FAMILIES))
    assert len({p for family in full.values() for p in family}) >= 400
    assert sweep.draw(5, ["pool"], 7) == {"pool": full["pool"][:7]}
    assert sweep.draw(6, ["pool"], 7) != {"pool": full["pool"][:7]}


@pytest.mark.parametrize("seed", range(5))
def test_drawn_problems_have_a_sane_size_and_print_as_their_source(seed):
    for family in sweep.draw(seed, list(sweep.FAMILIES)).values():
        for p in family:
            assert min(map(min, p.shapes)) > 0 and p.bytes < 2**31 and p.flops < 1e11, p
            assert eval(repr(p), vars(problems)) == p


@pytest.mark.parametrize("p", SMALL, ids=repr)
def test_the_judge_passes_right_results_and_no_others(p, monkeypatch):
    pytest.importorskip("torch")
    from comparison import pytorch

    assert pytorch.is_right(p)
    call = p.call()
    result = call()
    monkeypatch.setattr(type(p), "call", lambda _: lambda: result)  # a warm call that writes nothing
    assert not pytorch.is_right(p)


def test_a_wrong_result_comes_first_and_zeroes_the_mean():
    def row(name, ours, right=True):
        seconds = {"dnnlx": ours, "fast": 2.0, "slow": 9.0, "unable": None}
        return dict(family="f", problem=name, seconds=seconds, right=right, impl="", bytes=0, errors={})

    rows = [row("good", 0.25), row("poor", 4.0), row("wrong", 0.1, False)]
    assert math.isclose(report.overall(rows[:2]).mean, 2)
    assert report.overall(rows).mean == 0
    printed = report.text({"rows": rows, "machine": "", "limits": {"flops": {}, "bandwidth": [(1, 1)]}})
    assert printed.index("wrong") < printed.index("poor") < printed.index("good")


def test_the_command_saves_results_and_reuses_the_peers(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(limits, "PRODUCTS", {dtype: Gemm(1, 8, 8, 8, dtype=dtype) for dtype in ("f32", "f64")})
    monkeypatch.setattr(limits, "COPIES", limits.COPIES[:1])
    monkeypatch.setattr(limits, "PROBES", [*limits.PRODUCTS.values(), *limits.COPIES])
    argv = f"sweep --family brdgmm --count 2 --peers numpy --unchecked --reuse --results {tmp_path}".split()
    runs = []
    for _ in range(2):
        assert compare.main(argv) == 0
        runs.append([row["seconds"] for row in json.loads((tmp_path / "sweep.json").read_text())["rows"]])
    assert [times["numpy"] for times in runs[0]] == [times["numpy"] for times in runs[1]]
    assert capsys.readouterr().out.count("step='brdgmm'") == 4


def answers(name, *questions):
    with closing(Contender(name, threads=1)) as contender:
        return list(map(contender.ask, questions))


def with_ways(*calls):
    p = applications.Application()
    vars(p)["numpy"] = partial(list, calls)
    return p


def test_contenders_take_turns_and_keep_their_best_unless_out_of_reach():
    turns = []

    def scripted(name, *times):
        left = list(times)
        return SimpleNamespace(name=name, ask=lambda _: turns.append(name) or {"seconds": left.pop(0)})

    field = [scripted("a", 3, 2), scripted("slow", 7), scripted("unable", None), scripted("dnnlx", 8, 9)]
    row = {"seconds": {"reused": 5}, "errors": {}}
    compare.race(SMALL[0], row, field, rounds=2)
    assert turns == ["a", "slow", "unable", "dnnlx", "a", "dnnlx"]
    assert row["seconds"] == {"a": 2, "slow": 7, "unable": None, "reused": 5, "dnnlx": 8}


def test_a_failure_costs_one_problem():
    bad, good = answers("dnnlx", Conv(1, 3, (2,), 4, (1,), groups=2), Gemm(1, 2, 2, 2))
    assert "ValueError" in bad["error"] and good["seconds"] > 0
    crashed, good = answers("numpy", with_ways(partial(os._exit, 3)), with_ways(int))
    assert "status 3" in crashed["error"] and good["seconds"] > 0


def test_a_contender_that_dies_between_problems_starts_again():
    with closing(Contender("numpy", threads=1)) as contender:
        contender.ask(with_ways(int))
        contender.process.kill()
        contender.process.wait()
        assert contender.ask(with_ways(int))["seconds"] > 0


def test_a_way_that_is_stopped_costs_no_other():
    stopped = partial(signal.raise_signal, signal.SIGALRM)
    ways = [(int, stopped), (stopped, stopped), (stopped, int), ()]
    first, neither, last, none = answers("numpy", *(with_ways(*calls) for calls in ways))
    assert first["seconds"] > 0 and last["seconds"] > 0
    assert neither["seconds"] is None and "stopped" in neither["error"]
    assert none == {"seconds": None}
