"""What one whole analysis finds, and the reports made from it."""

import csv
import hashlib
import io
import json
import os
import re
import subprocess
from dataclasses import replace

import pytest
from rich.console import Console

from analyzer.candidate import Setting
from analyzer.reports import sweep as sweep_report
from analyzer.reports import terminal
from analyzer.reports.content import key_figures
from analyzer.reports.sweep import HeatCell, HeatMap
from analyzer.result import SweepPoint, load_result
from repotool.config import parse_config
from tests.compatibility.surface import RELEASED, json_keys
from tests.support.cli import program_or_skip, run_repotool

MARKUP = '=<img src="http://127.0.0.1:9/x" onerror="document.title=1">|*a*'


def test_the_winner_batches_and_holds_more_than_one_at_a_time_could(tuned):
    best, own = tuned.result["best"], tuned.result["trials"][0]
    assert (own["origin"], own["settings"]["sleepy"]["batching"]) == ("yours", False)
    assert best["settings"]["sleepy"]["batching"]
    assert 2 / 0.020 < best["max_rate_rps"] < 8 / 0.020
    assert best["p95_ms"] == best["run"]["latency_ms"]["p95"] <= 300
    assert best["run"]["offered_rps"] == best["max_rate_rps"]


def test_a_confirmed_rate_comes_from_a_fresh_run(tuned):
    probes = tuned.result["trials"][tuned.result["best"]["trial"] - 1]["runs"]
    assert tuned.result["outcome"] == "confirmed"
    assert tuned.result["best"]["run"]["seed"] not in {run["seed"] for run in probes}


def test_the_result_has_the_sweep_and_what_is_needed_to_repeat_it(tuned):
    sweep, page = tuned.result["sweep"], (tuned.out / "report.html").read_text()
    measured = [point for point in sweep["points"] if point["meets_slo"]]
    assert measured and {point["settings"]["sleepy"]["delay_us"] for point in sweep["points"]} == {0, 5000}
    for point in measured:
        assert point["throughput_rps"] == pytest.approx(sweep["rate"], rel=0.25)
        assert 1 < point["mean_batch_size"] <= 8 and 0 < point["busy_share"] <= 1
        assert point["p50_ms"] < point["p95_ms"] <= 300 and point["host_memory_mib"] > 0
    assert hashlib.sha256((tuned.model / "1" / "model.py").read_bytes()).hexdigest()[:12] in page
    assert "--slo-p95 300ms" in page


def test_a_heat_map_in_text_keeps_its_labels_however_many_columns_it_has():
    columns = [f"{count} inst., pref. none, max 32" for count in range(1, 9)]
    cells = [HeatCell(str(count), state="best" if count == 2 else "") for count in range(1, 9)]
    console = Console(width=80, file=io.StringIO())
    console.print(terminal.table(HeatMap("p95 ms", "delay", columns, [("0", cells), ("2 ms", cells)]).as_table()))
    lines = [" ".join(line.split()) for line in console.file.getvalue().splitlines()]
    assert lines[0] == "p95 ms by delay 0 2 ms"
    assert lines[3] == "2 inst., pref. none, max 32 2 (best) 2 (best)"


def test_a_pipelines_sweep_has_columns_for_one_model_and_names_another_only_where_it_differs(tuned):
    result, plain = load_result(tuned.out), Setting(1, None, 8, batching=False)
    settings = [
        {"before": replace(plain, instances=count), "model": Setting(1, None, size, batching=True), "after": plain}
        for count, size in ((1, 2), (1, 4), (2, 8))
    ]
    points = [SweepPoint(1, each, p95_ms=9.0) for each in settings]
    trials = [replace(result.trials[0], settings=settings[0])]
    result = replace(result, best=None, trials=trials, sweep=replace(result.sweep, points=points, baselines=[]))
    table = sweep_report.table(result)
    assert [(row[1], row[4]) for row in table.rows] == [
        ("2", ""),
        ("4", ""),
        ("8", "before: 2 instances, batching off"),
    ]
    legend = sweep_report.legend(result)
    assert "those of model. Unless a row differs, before, after: 1 instance, batching off." in legend


@pytest.mark.parametrize(("share", "shown"), [(0.25, "4.0\N{MULTIPLICATION SIGN}"), (3, "overloaded")])
def test_an_overloaded_config_is_never_shown_as_better_than_the_winner(tuned, share, shown):
    result = load_result(tuned.out)
    throughput = share * result.best.max_rate_rps
    overloaded = SweepPoint(1, result.trials[0].settings, None, throughput_rps=throughput, overloaded=True)
    result = replace(result, sweep=replace(result.sweep, baselines=[overloaded]))
    assert {label: value for label, value, _ in key_figures(result)}["Against yours"] == shown


def test_the_result_has_every_key_of_the_first_release(tuned):
    released = json.loads((RELEASED / "tensor_analysis" / "result.json").read_text())
    assert not json_keys(released) - json_keys(tuned.result)


def test_a_config_that_does_not_load_is_a_failed_trial_with_its_cause(tuned):
    failed = [trial for trial in tuned.result["trials"] if trial["failure"]]
    assert {trial["settings"]["sleepy"]["max_batch_size"] for trial in failed} == {16}
    assert all("out of memory" in trial["failure"] for trial in failed)


def test_every_trial_has_the_stand_in_gpus_memory(tuned):
    memories = [trial["gpu_memory_mib"] for trial in tuned.result["trials"] if not trial["failure"]]
    assert len(memories) >= 2
    assert all(memory and memory % 100 == 0 for memory in [*memories, tuned.result["best"]["gpu_memory_mib"]])


def test_the_best_config_keeps_the_comments_and_is_applied_once_confirmed(tuned):
    text = (tuned.out / "best" / "config.pbtxt").read_text()
    assert parse_config(text).HasField("dynamic_batching")
    assert "# Keep me." in text and "# And me." in text
    assert (tuned.model / "config.pbtxt").read_text() == text
    assert "+dynamic_batching" in tuned.process.stdout
    assert tuned.process.stdout.endswith("report.html\n")
    assert " s left]" in tuned.process.stderr


@pytest.mark.parametrize(("name", "form"), [("report.html", "html"), ("report.md", "markdown"), ("trials.csv", "csv")])
def test_report_renders_the_same_from_the_saved_result(tuned, name, form):
    assert run_repotool("report", tuned.out, "--format", form).stdout == (tuned.out / name).read_text()


@pytest.fixture
def with_markup(tuned, tmp_path):
    text = (tuned.out / "result.json").read_text().replace("sleepy", json.dumps(MARKUP)[1:-1])
    (tmp_path / "result.json").write_text(text)
    return tmp_path


def test_a_name_with_markup_stays_text(with_markup):
    html, markdown, table = (
        run_repotool("report", with_markup, "--format", form).stdout for form in ("html", "markdown", "csv")
    )
    assert "<img" not in html and "&lt;img" in html
    assert not re.search(r"(?<!\\)<img", re.sub(r"(?s)```diff.*?```", "", markdown))
    assert {row["model"] for row in csv.DictReader(table.splitlines())} == {f"'{MARKUP}"}


@pytest.mark.integration
def test_chromium_shows_the_report_with_no_error_and_no_request(with_markup):
    page, log = with_markup / "report.html", with_markup / "network.json"
    run_repotool("report", with_markup, "-o", page)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    command = [program_or_skip("chromium"), *flags.split(), "--disable-component-update", "--enable-logging=stderr"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    command += [f"--user-data-dir={with_markup}/profile", f"--log-net-log={log}", "--dump-dom", page.as_uri()]
    browser = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "<circle" in browser.stdout and "&lt;img" in browser.stdout
    assert not re.search("<(img|script|iframe)", browser.stdout)
    assert "CONSOLE" not in browser.stderr
    # The browser's own requests have no initiator, and a page's would have one.
    initiators = set(re.findall(r'"initiator":"([^"]*)"', log.read_text()))
    assert not initiators & {"null", "file://"}


def test_compare_says_where_two_results_were_not_measured_alike(tuned, tmp_path):
    other = json.loads(json.dumps(tuned.result))
    other["best"]["max_rate_rps"] *= 2
    other["setup"]["protocol"] = "grpc"
    (tmp_path / "other.json").write_text(json.dumps(other))
    shown = run_repotool("compare", tuned.out, tmp_path / "other.json").stdout
    assert "2.00\N{MULTIPLICATION SIGN}" in shown
    assert re.findall("They differ in (\\w+)", shown) == ["target"]


@pytest.mark.parametrize(
    ("content", "said"), [("{", "is not JSON"), ("[]", "is not an analysis"), ('{"format_version": 99}', "Upgrade")]
)
def test_an_unreadable_result_gets_one_message(tmp_path, content, said):
    (tmp_path / "result.json").write_text(content)
    run = run_repotool("report", tmp_path)
    assert run.returncode == 2
    assert said in run.stderr


def test_a_result_saved_by_windows_tools_still_opens(tuned, tmp_path):
    (tmp_path / "result.json").write_text((tuned.out / "result.json").read_text(), "utf-16", newline="\r\n")
    assert load_result(tmp_path) == load_result(tuned.out)
