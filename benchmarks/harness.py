"""Timing, memory and reporting for the suites. A suite is a module with `run(bench)`."""

import contextlib
import gc
import itertools
import json
import re
import statistics
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path


def resident_mib(field="VmRSS", pid="self"):
    """A process's resident memory; `VmHWM` gives its peak. Linux only."""
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


@contextlib.contextmanager
def peak_growth(pid="self"):
    """Give a list that holds, after the block, the most MiB that the process gained during it."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    before, growth = resident_mib(pid=pid), []
    yield growth
    growth.append(resident_mib("VmHWM", pid) - before)


def require_same(expected, *contenders):
    """Each contender must give exactly the expected items, or its time would mean nothing."""
    for place, items in enumerate(contenders):
        for number, (wanted, item) in enumerate(itertools.zip_longest(expected, items)):
            assert wanted == item, f"contender {place} differs at item {number}"


@dataclass
class Bench:
    folder: Path  # Scratch space, on tmpfs unless the command line says otherwise.
    quick: bool
    results: Path

    def size(self, full):
        """An input size, cut to a tenth in quick mode."""
        return max(1, full // 10) if self.quick else full

    def race(self, job, ours, peers, *, amount, unit, target=None, shown=None, reset=None, rounds=5):
        """Time `ours` against the fastest of `peers`, in turns that rotate who goes first, and report median rates.

        `shown` contenders are timed once, and do not count as peers. `reset` runs untimed before every call.
        """
        contenders = {"tfrfs": ours, **peers, **(shown or {})}
        seconds, memory = {name: [] for name in contenders}, 0
        gc.collect()
        gc.freeze()  # Or else each collection would walk all of TensorFlow.
        for round_ in range(min(rounds, 3) if self.quick else rounds):
            order = deque(["tfrfs", *peers] if round_ else contenders)
            order.rotate(round_)
            for name in order:
                if reset:
                    reset()
                gc.collect()
                with peak_growth() as growth:
                    start = time.perf_counter()
                    contenders[name]()
                    seconds[name].append(time.perf_counter() - start)
                if name == "tfrfs":
                    memory = max(memory, *growth)
        gc.unfreeze()
        rates = {name: amount / statistics.median(times) for name, times in seconds.items()}
        ratio = rates["tfrfs"] / max(rates[name] for name in peers) if peers else None
        figures = ", ".join(f"{name} {rate:,.{0 if rate >= 100 else 2}f}" for name, rate in rates.items())
        self._report(
            {"job": job, "ratio": ratio, "target": target, "rates": rates, "unit": unit, "peak_mib": memory},
            f"{f'{ratio:.2f}x' if peers else '':>8} {f'target {target}x' if target else '':<12}",
            met=target is None or ratio >= target,
            detail=f"+{memory:.0f} MiB  {figures} {unit}",
        )
        return rates

    def figure(self, job, value, unit, *, at_most=None, at_least=None):
        """Report one measured value, beside its limit if it has one."""
        limit = f"<= {at_most}" if at_most is not None else f">= {at_least}" if at_least is not None else ""
        self._report(
            {"job": job, "value": value, "unit": unit, "limit": limit},
            f"{value:8.3f} {limit:<12}",
            met=(at_most is None or value <= at_most) and (at_least is None or value >= at_least),
            detail=unit,
        )

    def point(self, chart, line, x, y, label=""):
        """Report one point of a curve, for `chart.draw_curves`."""
        row = {"job": f"{chart}: {line} {label}", "chart": chart, "line": line, "x": x, "y": y, "label": label}
        self._report(row, f"{x:8.3f} {y:<12.1f}", met=True, detail="")

    def _report(self, row, figures, met, detail):
        print(f"{row['job']:<52}{figures} {'    ' if met else 'MISS'} {detail}", flush=True)
        with self.results.open("a") as file:
            file.write(json.dumps(row | {"met": bool(met)}) + "\n")
