"""The files that an analysis leaves under `--out`. It replaces and removes only those that an earlier one wrote."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from analyzer.reports.csv import render_csv
from analyzer.reports.html import render_html
from analyzer.reports.markdown import render_markdown
from analyzer.result import LOG_HEADING, RESULT_FILE, Result, load_result, result_json
from repotool.config import encode_config_text
from repotool.errors import RepotoolError
from repotool.files import changing_files, file_sha256, has_content
from repotool.repository.model import CONFIG_FILE

REPORT_FILE = "report.html"
STUDY_FILE = "study.db"
BEST_FOLDER = "best"
_REPORTS = {REPORT_FILE: render_html, "report.md": render_markdown, "trials.csv": render_csv}
_ENGINE_FILES = ("model.json", "model.yaml")
_REPORT_MARK = re.compile(rb"\Aanalysis,trial,origin,|: repotool analysis</title>|\n- Made: [^\n]*, by repotool ")


def variant_log(number: int) -> str:
    return f"server-variant-{number}.log"


def is_report(path: Path) -> bool:
    return bool(_REPORT_MARK.search(_head(path)))


def claim_folder(out: Path, models: Sequence[str], logs: Iterable[str], *, of_tokens: bool, has_study: bool) -> None:
    """Refuse, before the long work, a folder in which a file of the user's is in the way."""
    files = (CONFIG_FILE, *_ENGINE_FILES) if of_tokens else (CONFIG_FILE,)
    best = [Path(BEST_FOLDER, folder, file) for folder in ("", *(models if models[1:] else ())) for file in files]
    earlier, study = _earlier_result(out), _head(out / STUDY_FILE)
    own = _own_files(out, earlier)
    names = [name for name in (RESULT_FILE, *_REPORTS, *map(str, best)) if name not in own]
    has_bare_logs = not earlier.files if earlier else b"repotool-v" in study  # As the first release left them.
    if not has_bare_logs:
        names += [name for name in logs if not _head(out / name).startswith(LOG_HEADING.encode())]
    if has_study and b"CREATE TABLE studies" not in study:
        names.append(STUDY_FILE)
    _refuse_users_files(out, names)


def write_folder(result: Result, out: Path, force: bool = False, build_files: Mapping[str, Path] | None = None) -> None:
    reports = {name: render(result).encode() for name, render in _REPORTS.items()}
    contents: dict[str, bytes | Path] = {**_best_files(result), **reports, **(build_files or {})}
    own = _own_files(out, _earlier_result(out))
    if not force:
        _refuse_users_files(out, [name for name in (RESULT_FILE, *contents) if name not in own])
    # With the outgoing files' hashes, and in place first, it knows its own at every step, even after a power cut.
    files = {name: [digest] for name, digest in own.items() if name != RESULT_FILE}
    for name, content in contents.items():
        digest = file_sha256(content) if isinstance(content, Path) else hashlib.sha256(content).hexdigest()
        files[name] = sorted({*files.get(name, ()), digest})
    with changing_files() as change:
        change.write(out / RESULT_FILE, result_json(replace(result, files=files)))
        for name, content in contents.items():
            change.write(out / name, content)
        for name in sorted(files.keys() - contents.keys()):  # An earlier run's winner must not pass for this one's.
            change.remove(out / name)


def _best_files(result: Result) -> dict[str, bytes]:
    """The first model's config is `config.pbtxt`; where there are several, each is also under its own name."""
    results = [result] if result.builds else [result, *result.variants]  # Builds share their models' names.
    changes = {name: change for each in results if each.best for name, change in each.best.configs.items()}
    folders = {name: name for name in changes} if len(changes) > 1 or result.variants else {}
    if result.best:
        folders[""] = next(iter(result.question.shares))
    return {
        str(Path(BEST_FOLDER, folder, Path(place).name)): encode_config_text(text)
        for folder, name in folders.items()
        for place, text in {CONFIG_FILE: changes[name].text, **changes[name].files}.items()
    }


def _earlier_result(out: Path) -> Result | None:
    with suppress(RepotoolError):
        return load_result(out / RESULT_FILE)
    return None


def _own_files(out: Path, earlier: Result | None) -> dict[str, str]:
    """Those that are still as that analysis left them, with their hashes."""
    if earlier is None:
        return {}
    # The first release's results list no files.
    listed = earlier.files or {name: [hashlib.sha256(data).hexdigest()] for name, data in _best_files(earlier).items()}
    unlisted = [] if earlier.files else [name for name in _REPORTS if is_report(out / name)]
    present = {
        name: file_sha256(out / name)
        for name in (RESULT_FILE, *listed, *unlisted)
        if not (Path(name).is_absolute() or ".." in Path(name).parts) and (out / name).is_file()
    }
    return {name: digest for name, digest in present.items() if name not in listed or digest in listed[name]}


def _head(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(1 << 20)


def _refuse_users_files(out: Path, names: Iterable[str]) -> None:
    if taken := [str(out / name) for name in names if has_content(out / name) or (out / name).is_dir()]:
        raise RepotoolError(
            f"analyze would replace what it did not write, or what has been edited since: {', '.join(taken)}.",
            "Choose another --out, or add --force.",
        )
