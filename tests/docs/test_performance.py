import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_page_and_the_readme_give_the_recorded_figures(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    report = runpy.run_path(str(ROOT / "benchmarks/report.py"))
    assert report["table"]() in report["PAGE"].read_text("utf-8")
    mean = report["mean_over_apex"](list(report["SCORES"].values()))
    assert f"{mean:.2f} times" in (ROOT / "README.md").read_text("utf-8")
