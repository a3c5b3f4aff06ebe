"""Draw the comparisons with TRL in a results file as SVG: `python -m benchmarks.speed.chart runs/speed.json`."""

import json
import sys
from pathlib import Path

from benchmarks.speed.cases import speedup
from benchmarks.speed.workloads import WORKLOADS

LEFT, FULL, ROW = 100, 440, 52


def bar(top: int, share: float, colour: str, label: str) -> str:
    width = round(FULL * share)
    return (
        f'<rect x="{LEFT}" y="{top}" width="{width}" height="17" rx="2" fill="{colour}"/>'
        f'<text x="{LEFT + width + 6}" y="{top + 13}">{label}</text>'
    )


def draw(results: dict) -> str:
    """Each pair is scaled to its slower side."""
    names = [name for name in WORKLOADS if {"baseline", "keelrl"} <= results.get(name, {}).keys()]
    shapes = []
    for row, name in enumerate(names):
        result, top = results[name], 14 + row * ROW
        theirs, ours = result["baseline"]["seconds"], result["keelrl"]["seconds"]
        ratio = speedup(name, result["keelrl"], result["baseline"])
        shapes += [
            f'<text x="12" y="{top + 23}" font-weight="600">{name}</text>',
            bar(top, min(1, ratio), "#b4bac2", f"TRL {theirs:.0f} s"),
            bar(top + 20, min(1, 1 / ratio), "#1f6feb", f"keelrl {ours:.0f} s, {ratio:.1f} times as fast"),
        ]
    size = f'width="680" height="{14 + len(names) * ROW}"'
    style = 'font-family="sans-serif" font-size="13" fill="#1f2328"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}><rect {size} fill="#fff"/>'
    return "\n".join([opening, *shapes, "</svg>"])


if __name__ == "__main__":
    print(draw(json.loads(Path(sys.argv[1]).read_text())))
