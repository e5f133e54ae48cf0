"""Times dnnlx beside its peers, checks its results, and reports each problem, worst first.

asv_bench/install_peers.sh
python asv_bench/compare.py standard
python asv_bench/compare.py applications
python asv_bench/compare.py sweep --seed 7 --family conv-f32,pool --count 40 --reuse
"""

import argparse
import json
import re
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from benchmarks.problems import Problem
from comparison import applications, limits, report, standard, sweep, worker
from comparison.contender import Contender

import dnnlx

RESULTS = Path(__file__).parent / ".results"
SUITES = {"standard": standard, "sweep": sweep, "applications": applications}
OUT_OF_REACH = 2  # times the fastest peer's time; a slower peer takes no more turns


def words(text: str) -> list[str]:
    return text.split(",")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("suite", choices=SUITES)
    add("--family", type=words, default=[""], help="only families whose names start with one of these: a,b")
    add("--match", default="", help="only problems whose text matches this regular expression")
    add("--seed", type=int, default=0, help="of the sweep")
    add("--count", type=int, help="of the sweep's problems (default: 420 over all families)")
    add("--peers", type=words, default=list(worker.PEERS), help=f"some of {','.join(worker.PEERS)}")
    add("--threads", type=int, default=dnnlx.get_num_threads())
    add("--rounds", type=int, default=1, help="turns on each problem, of which a contender keeps its best")
    add("--reuse", action="store_true", help="take the peers' times from earlier runs, where there are any")
    add("--unchecked", action="store_true", help="do not check dnnlx's results against PyTorch's")
    add("--worst", type=int, help="print only this many problems")
    add("--list", action="store_true", help="print the problems and stop")
    add("--results", type=Path, default=RESULTS, help="the folder for SUITE.json and the peers' times")
    args = parser.parse_args(argv)
    known = SUITES[args.suite].FAMILIES
    for wanted, names in ((args.family, known), (args.peers, worker.PEERS)):
        for word in wanted:
            if not any(name.startswith(word) if names is known else name == word for name in names):
                parser.error(f"{word!r} is none of {', '.join(names)}")
    if min(args.threads, args.rounds, 1 if args.count is None else args.count) < 1:
        parser.error("--threads, --rounds and --count must be positive")
    args.family = [name for name in known if name.startswith(tuple(args.family))]
    return args


def chosen(args: argparse.Namespace) -> dict[Problem, str]:
    """Each problem and its family."""
    families = sweep.draw(args.seed, args.family, args.count) if args.suite == "sweep" else SUITES[args.suite].FAMILIES
    return {p: name for name in args.family for p in families[name] if re.search(args.match, repr(p))}


def machine(threads: int) -> str:
    """A virtual machine may hide all of the CPU's name but its brand, so the numbers are given too."""
    found = re.search(r"family\s*: (.*)\nmodel\s*: (.*)\nmodel name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = found.expand(r"\3 (family \1, model \2)") if found else "Unknown CPU"
    return f"{cpu}, {dnnlx.isa()}, {threads} thread{'s' * (threads > 1)}"


def take_turn(p: Problem, row: report.Row, contender: Contender) -> None:
    answer, name = contender.ask(p), contender.name
    if "error" in answer:
        row["errors"][name] = answer.pop("error")
    if "seconds" in answer:
        row["seconds"][name] = min(filter(None, (answer.pop("seconds"), row["seconds"].get(name))), default=None)
    row |= answer


def race(p: Problem, row: report.Row, running: list[Contender], rounds: int) -> None:
    """All turns on one problem follow each other, so that they find a shared machine in the same state."""
    for _ in range(rounds):
        for contender in running:
            take_turn(p, row, contender)
        peers = report.ranked_peers(row)
        close = [name for seconds, name in peers if seconds <= OUT_OF_REACH * peers[0][0]]
        running = [contender for contender in running if contender.name in ("dnnlx", *close)]


def measure(problems: list[Problem], args: argparse.Namespace) -> dict[Problem, report.Row]:
    """Saves the peers' times as they come, so that an interrupted run can go on with --reuse."""
    file = args.results / f"peers, {machine(args.threads)}.json".replace("/", "-")
    saved, rows = json.loads(file.read_text()) if file.exists() else {}, {}
    with ExitStack() as stack:
        names = (*args.peers, "dnnlx", worker.JUDGE)
        *contenders, judge = (stack.enter_context(closing(Contender(name, args.threads))) for name in names)
        for p in [*limits.PROBES, *problems, *limits.PROBES]:  # twice, as the machine may be busy at one end
            print(repr(p), file=sys.stderr)
            times = saved.setdefault(repr(p), {})
            known = {name: seconds for name, seconds in times.items() if args.reuse and name in args.peers}
            row = rows.setdefault(p, {"seconds": dict(known), "errors": {}})
            race(p, row, [contender for contender in contenders if contender.name not in known], args.rounds)
            if p in problems and not args.unchecked:
                take_turn(p, row, judge)
            times |= {name: seconds for name, seconds in row["seconds"].items() if name in worker.PEERS}
            file.write_text(json.dumps(saved))
    return rows


def run(args: argparse.Namespace) -> dict[str, Any]:
    problems = chosen(args)
    args.results.mkdir(parents=True, exist_ok=True)
    rows = measure(list(problems), args)
    results = {
        "machine": machine(args.threads),
        "seed": args.seed,
        "limits": limits.from_times({p: min(filter(None, rows[p]["seconds"].values())) for p in limits.PROBES}),
        "rows": [
            {"family": family, "problem": repr(p), "dtype": p.dtype, "flops": p.flops, "bytes": p.bytes, **rows[p]}
            for p, family in problems.items()
        ],
    }
    (args.results / f"{args.suite}.json").write_text(json.dumps(results, indent=1))
    return results


def main(argv: list[str] | None = None) -> int:
    """Fails if dnnlx got any problem wrong, or could not be checked."""
    args = parse(argv)
    if args.list:
        print(*(f"{family:<18}{p!r}" for p, family in chosen(args).items()), sep="\n")
        return 0
    results = run(args)
    print(report.text(results, args.worst))
    return int(any(report.ratio(row) == 0 or worker.JUDGE in row["errors"] for row in results["rows"]))


if __name__ == "__main__":
    sys.exit(main())
