"""Run the benchmarks and print one Markdown table."""

import argparse
import multiprocessing
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rollmill.operators.units import format_size

from .harness import ROLLMILL, Benchmark, Measurement, Target, all_benchmarks, measure_named

HEADER = ("work", "who", "median", "spread", "peak memory", "stored", "PSNR", "rollmill ÷ this", "target")


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def verdict(target: Target, ours: Measurement, theirs: Measurement) -> str:
    def judged(ratio: float, limit: float) -> str:
        return f"≤ {limit:.3g}: {'met' if ratio <= limit else '**missed**'}"

    time, memory = judged(ours.median / theirs.median, target.ratio), ours.peak_bytes / theirs.peak_bytes
    return f"{time}; memory {memory:.2f} {judged(memory, target.memory_ratio)}" if target.memory_ratio else time


def rows(benchmark: Benchmark, results: dict[str, Measurement]) -> list[tuple[str, ...]]:
    targets = {target.against: target for target in benchmark.targets}
    lines = []
    for name, result in sorted(results.items(), key=lambda item: item[0] != ROLLMILL):
        ratio = results[ROLLMILL].median / result.median
        lines.append(
            (
                f"{benchmark.name} ({benchmark.clock} time per {benchmark.unit})" if name == ROLLMILL else "",
                name,
                duration(result.median),
                f"{result.spread:.0%}" if len(result.costs) > 1 else "",
                format_size(result.peak_bytes),
                format_size(result.stored_bytes) if result.stored_bytes else "",
                f"{result.psnr:.1f} dB" if result.psnr else "",
                "" if name == ROLLMILL else f"{ratio:.3g}",
                verdict(targets[name], results[ROLLMILL], result) if name in targets else "",
            )
        )
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the benchmarks whose names contain one of these")
    parser.add_argument("--data", type=Path, help="a folder with pusht.zarr.zip and g1/; else data is generated")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the amount of work")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    chosen = [b for name, b in all_benchmarks().items() if not options.words or any(w in name for w in options.words)]
    if not chosen:
        sys.exit(f"No benchmark matches. There are: {', '.join(all_benchmarks())}.")
    print(f"| {' | '.join(HEADER)} |\n|{'---|' * len(HEADER)}")
    failed = []
    for benchmark in chosen:
        # A fresh process each, so that memory and caches do not carry over.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            job = pool.submit(measure_named, benchmark.name, options.data, options.scale, options.runs)
            if error := job.exception():  # The rest of a long run is still worth having.
                traceback.print_exception(error)
                failed.append(benchmark.name)
                continue
            for row in rows(benchmark, job.result()):
                print(f"| {' | '.join(row)} |", flush=True)
    if failed:
        sys.exit(f"These failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
