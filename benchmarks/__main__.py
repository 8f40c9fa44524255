"""Run the benchmark suites, each in a process of its own, since peers clash and memory figures must start clean."""

import argparse
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Bench
from tests import servers  # noqa: F401  (Importing it keeps the cloud clients offline.)

SUITES = sorted(path.stem.removeprefix("suite_") for path in Path(__file__).parent.glob("suite_*.py"))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--quick", action="store_true", help="use inputs a tenth of the size")
    parser.add_argument("--folder", default="/dev/shm", help="where the files go (default: %(default)s)")
    parser.add_argument("--results", type=Path, default=Path("build/benchmarks.jsonl"))
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()

    if args.child:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            suite = importlib.import_module(f"benchmarks.suite_{args.suites[0]}")
            return suite.run(Bench(Path(folder), args.quick, args.results))

    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.write_text("")
    failed = []
    for suite in args.suites or SUITES:
        print(f"\n== {suite}", flush=True)
        options = ["--child", "--folder", args.folder, "--results", args.results, *["--quick"] * args.quick]
        if subprocess.run([sys.executable, "-m", "benchmarks", suite, *options]).returncode:
            failed.append(suite)
    importlib.import_module("benchmarks.chart").draw(args.results)
    return f"failed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main())
