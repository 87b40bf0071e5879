"""Rewrite the chart and the table of docs/performance.md from results/."""

import json
import re
from pathlib import Path

from score import APEX_TIMES, RESULTS, Score, mean_over_apex, score

PAGE = Path(__file__).parents[1] / "docs/performance.md"
PEER_NAMES = {"apex": "Apex", "torch": "torch", "compiled": "compiled", "liger": "Liger"}
HEADINGS = "Workload", "Wall, µs", "GPU, µs", "Of floor", "Speed over Apex", "Over the fastest peer"

RUN, RECORDED = (
    json.loads(path.read_text())["rows"] for path in (RESULTS / "h100.json", APEX_TIMES)
)
SCORES = {name: score(RUN[name], theirs) for name, theirs in RECORDED.items()}


def _line(name: str, result: Score) -> str:
    ours, torch = RUN[name]["apex"], RUN[name].get("torch")
    lead = f"{result.over_fastest:.2f} {PEER_NAMES[result.fastest_peer]}"
    cells = (
        f"`{name}`",
        f"{result.ours_us:,.0f}",
        f"{ours['gpu_us']:,.0f}" if "gpu_us" in ours else "",
        f"{result.share_of_floor:.0%}" if result.share_of_floor else "",
        f"{result.over_apex:.2f}",
        f"**{lead}**" if result.over_fastest < 1.05 else lead,
        f"{ours['peak_mb']:,.0f}" + (f" ({torch['peak_mb']:,.0f})" if torch else ""),
    )
    return f"| {' | '.join(cells)} |"


def table() -> str:
    head = f"| {' | '.join(HEADINGS)} | Peak MiB (torch) |\n|---|{'--:|' * len(HEADINGS)}"
    lines = [_line(name, result) for name, result in SCORES.items()]
    mean = (
        f"The geometric mean is **{mean_over_apex(list(SCORES.values())):.2f} times** Apex's speed."
    )
    return "\n".join([head, *lines, "", mean])


def draw_chart(path: Path) -> None:
    from matplotlib import pyplot, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "apexjit", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(7, 8), layout="constrained")
    speeds = [result.over_apex for result in SCORES.values()]
    peers = [result.over_apex / result.over_fastest for result in SCORES.values()]
    axes.barh(list(SCORES), [speed - 1 for speed in speeds], left=1, label="apexjit")
    axes.plot(peers, list(SCORES), "k|", markersize=9, markeredgewidth=2, label="fastest peer")
    axes.set(xscale="log", xlim=(0.7, 12), ylim=(len(SCORES) - 0.3, -0.7))
    axes.set_xlabel("Speed over NVIDIA's Apex, on an H100")
    axes.set_xticks(ticks := [1, 1.5, 2, 3, 5, 10], [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.grid(axis="x", alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    generated = r"(?s)(?<=<!-- table -->\n\n).*(?=\n\n<!-- end -->)"
    PAGE.write_text(re.sub(generated, table(), PAGE.read_text("utf-8")), "utf-8")
    draw_chart(PAGE.with_suffix(".svg"))
