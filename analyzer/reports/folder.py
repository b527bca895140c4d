"""The files that an analysis leaves under `--out`."""

from pathlib import Path

from analyzer.reports.csv import render_csv
from analyzer.reports.html import render_html
from analyzer.reports.markdown import render_markdown
from analyzer.result import RESULT_FILE, Result, save_result
from repotool.config import encode_config_text
from repotool.files import write_atomically

REPORT_FILE = "report.html"
BEST_FOLDER = "best"
_BEST_FILES = ("config.pbtxt", "model.json", "model.yaml")


def write_folder(result: Result, out: Path) -> None:
    save_result(result, out / RESULT_FILE)
    _write_best(result, out / BEST_FOLDER)
    for name, render in ((REPORT_FILE, render_html), ("report.md", render_markdown), ("trials.csv", render_csv)):
        write_atomically(out / name, render(result))


def _write_best(result: Result, folder: Path) -> None:
    """The first model's config is `config.pbtxt`; where there are several, each is also under its own name."""
    # An earlier run's winner must not pass for this one's.
    for stale in [path for name in _BEST_FILES for path in (*folder.glob(name), *folder.glob(f"*/{name}"))]:
        stale.unlink()
    changes = {
        name: change for each in (result, *result.variants) if each.best for name, change in each.best.configs.items()
    }
    paths = {folder / name / "config.pbtxt": name for name in changes} if len(changes) > 1 or result.variants else {}
    if result.best:
        paths[folder / "config.pbtxt"] = next(iter(result.question.shares))
    for path, name in paths.items():
        write_atomically(path, encode_config_text(changes[name].text))
        for place, text in changes[name].files.items():
            write_atomically(path.with_name(Path(place).name), text)
