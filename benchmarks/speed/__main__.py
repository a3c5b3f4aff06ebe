"""Run each side of each case in turn, in a process of its own. Each result is printed and stored as it comes.

A side that is not run keeps its stored result, if that was for the same model and data, and ratios use it.
"""

import argparse
import json
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.speed.cases import CASES, SIDES, sides_of, speedup
from benchmarks.speed.isolation import measure
from benchmarks.speed.workloads import MODEL, WORKLOADS, Inputs, Workload

HEADER = """\
| Case | Side | Seconds | Peak GiB | Tokens trained, sampled | Speed over the baseline's | keelrl's speed over this |
|---|---|---|---|---|---|---|"""


def parse_options() -> argparse.Namespace:
    sides = "sides:\n" + "\n".join(f"  {side:<13}{meaning}" for side, meaning in SIDES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=sides, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=CASES, help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument(
        "--sides",
        nargs="+",
        choices=[*SIDES, "all"],
        default=["keelrl", "baseline"],
        metavar="SIDE",
        help="those to run, of the ones that a case has, or `all`; by default keelrl and baseline",
    )
    parser.add_argument("--gsm8k", help="GSM8K's train.jsonl; by default, made-up problems of about its lengths")
    parser.add_argument("--model", help="a hub name or folder, in place of each case's own model")
    parser.add_argument("--layers", type=int, help="run only the model's first layers")
    parser.add_argument("--json", type=Path, default=Path("runs/speed.json"))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    if options.layers is not None and options.layers < 1:
        parser.error("--layers must be at least 1")
    return options


@contextmanager
def inputs_of(case: str, options: argparse.Namespace) -> Iterator[Inputs]:
    workload = WORKLOADS.get(case, Workload())
    layers = options.layers or workload.layers
    if not (layers or workload.hybrid):
        yield Inputs(options.model or MODEL, options.gsm8k)
        return
    with tempfile.TemporaryDirectory() as folder:
        measure("models:write", workload, options.model, layers, folder)
        yield Inputs(folder, options.gsm8k)


def table_row(case: str, side: str, results: dict) -> str:
    def ratio(one: str, other: str) -> str:
        known = one != other and one in results and other in results
        return f"{times:.2f}" if known and (times := speedup(case, results[one], results[other])) else ""

    result = results[side]
    seconds = f"{result['seconds']:.1f}"
    if "warm_up_seconds" in result:
        seconds += f", after {result['warm_up_seconds']:.0f} to warm up"
    tokens = ", ".join(str(result[key]) for key in ("row_tokens", "sampled_tokens") if key in result)
    cells = [case, side, seconds, f"{result['peak_gib']:.1f}", tokens, ratio(side, "baseline"), ratio("keelrl", side)]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    options, failed = parse_options(), []
    options.json.parent.mkdir(parents=True, exist_ok=True)
    stored = json.loads(options.json.read_text()) if options.json.exists() else {}
    settings = {"model": options.model, "layers": options.layers, "gsm8k": options.gsm8k}
    print(HEADER, flush=True)
    for case in options.cases:
        if stored.get(case, {}).get("settings") != settings:
            stored[case] = {"settings": settings}
        with inputs_of(case, options) as inputs:
            sides = sides_of(case, inputs)
            for side in SIDES if "all" in options.sides else options.sides:
                try:
                    result = measure(*sides[side]) if side in sides else None
                except Exception:  # The other sides take minutes too, and need not be lost.
                    traceback.print_exc()
                    failed.append(f"{case} {side}")
                    continue
                if result:
                    stored[case][side] = result
                    options.json.write_text(json.dumps(stored, indent=2) + "\n")
                    print(table_row(case, side, stored[case]), flush=True)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
