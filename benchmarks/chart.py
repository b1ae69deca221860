"""Draws docs/performance.svg from the H100 table in docs/performance.md: python benchmarks/chart.py"""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| `([\w-]+)` \| (\w+ \w+) \| ([\d,]+)(?: †)? \| ([\d,]+) \|([ \d,]*)\|", re.MULTILINE)
LEFT, TOP, PITCH, VLLM_WIDTH, WIDTH = 220, 56, 26, 80, 780
MOOT, LIMIT, INK = "#1f6feb", "#d8dee4", "#24292f"


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{INK}">{words}</text>'


def bar(y: float, ratio: float, colour: str) -> str:
    return f'<rect x="{LEFT}" y="{y}" width="{ratio * VLLM_WIDTH:.0f}" height="18" fill="{colour}"/>'


def main() -> None:
    rows = ROW.findall((DOCS / "performance.md").read_text())
    height = TOP + PITCH * len(rows) + 8
    shapes = [
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        text(
            12, 22, "Speed on one H100, as a multiple of vLLM's. Grey is what the memory's bandwidth allows."
        ),
        text(LEFT + VLLM_WIDTH, TOP - 10, "vLLM", "middle"),
    ]
    for index, (model, name, *figures) in enumerate(rows):
        moot, vllm, limit = (float(figure.replace(",", "").strip() or 0) for figure in figures)
        y = TOP + PITCH * index
        shapes += [bar(y, limit / vllm, LIMIT), bar(y, moot / vllm, MOOT)]
        shapes.append(text(LEFT - 8, y + 14, f"{model}, {name}", "end"))
        shapes.append(text(LEFT + VLLM_WIDTH * max(moot / vllm, 1) + 6, y + 14, f"{moot / vllm:.2f}"))
    shapes.append(
        f'<path d="M{LEFT + VLLM_WIDTH} {TOP - 6}V{height - 8}" stroke="{INK}" stroke-dasharray="3"/>'
    )
    size = f'width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>", ""]
    (DOCS / "performance.svg").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
