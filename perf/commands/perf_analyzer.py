"""perf_analyzer's options, translated into those of `perf`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perf.commands.levels import MOST_LEVELS
from repotool.errors import RepotoolError
from repotool.output.console import stderr
from repotool.output.help import GroupedHelp

_WINDOWS = 3  # perf_analyzer reports the mean of its last three.
_SHORT = {
    "-m": "model-name",
    "-x": "model-version",
    "-p": "measurement-interval",
    "-f": "latency-report-file",
    "-l": "latency-threshold",
    "-s": "stability-percentage",
    "-r": "max-trials",
    "-a": "async",
    "-v": "verbose",
    **{f"-{letter}": letter for letter in "zcdt"},
}
_RENAMED = {
    "model-version": "--model-version",
    "num-of-sequences": "--sequences",
    "data-directory": "--input-data",
    "request-distribution": "--arrivals",
    "t": "--concurrency",
    **dict.fromkeys(["ssl-grpc-root-certifications-file", "ssl-https-ca-certificates-file"], "--tls-ca"),
    **dict.fromkeys(["ssl-grpc-certificate-chain-file", "ssl-https-client-certificate-file"], "--tls-cert"),
    **dict.fromkeys(["ssl-grpc-private-key-file", "ssl-https-private-key-file"], "--tls-key"),
}
_NEEDLESS = {
    **dict.fromkeys(["async", "sync", "max-threads"], "requests never wait for a thread, and --processes adds senders"),
    **dict.fromkeys(["stability-percentage", "max-trials"], "each level is run once, and drift in it is reported"),
    **dict.fromkeys(["verbose", "extra-verbose"], "--format json has every figure"),
    "streaming": "tensors are sent as unary calls, and a language model's answers always as streams",
    "warmup-request-count": "the warm-up is a time, which --warmup sets",
    "bls-composing-models": "every model that ran is reported",
    "metrics-interval": "GPU figures are sampled several times a second",
    "output-shared-memory-size": "outputs of no fixed size come back in the answer",
    "sequence-length-variation": "every synthetic sequence has --sequence-length steps",
    "sequence-id-range": "sequence ids are chosen so that they never collide",
    "serial-sequences": "a sequence always has one request in flight",
    "model-signature-name": "it is for TensorFlow Serving",
}
# What to use instead, and the values that ask for nothing but what `perf` does.
_UNSUPPORTED: dict[str, tuple[str, ...]] = {
    "service-kind": ("Measure a running KServe v2 server, or an OpenAI-compatible one with -i openai.", "triton"),
    **dict.fromkeys(["triton-server-directory", "model-repository"], ("Start the server, and give its --url.",)),
    **dict.fromkeys(["grpc-method", "proto"], ("Only KServe's gRPC service can be measured.",)),
    "binary-search": ("Give --slo-p95 and no load, which searches for the highest rate.",),
    **dict.fromkeys(["c", "d", "periodic-concurrency-range", "request-period"], ("Use --concurrency-range.",)),
    "session-concurrency": ("Use --concurrency, with prompts from --input-data.",),
    "fixed-schedule": ("Give the times to --replay, and the requests to --input-data.",),
    "request-parameter": ("For a language model, use --output-tokens and --extra.",),
    "profile-export-file": ("Use --format json, which has each run's figures but not each request's.",),
    "endpoint": ("Write the path in --url, as in http://HOST:PORT/v1/chat/completions.",),
    "enable-mpi": ("Use `repotool analyze --model A --model B` to load several models at once.",),
    "grpc-compression-algorithm": ("Requests are sent uncompressed: leave it out.", "none"),
    **dict.fromkeys(["input-tensor-format", "output-tensor-format"], ("Tensors are binary: leave it out.", "binary")),
    **dict.fromkeys(["trace-rate", "trace-count", "log-frequency"], ("Use Triton's --trace-config.",)),
    "trace-level": ("Use Triton's --trace-config.", "off"),
    "ssl-https-verify-peer": ("Certificates are always checked: give --tls-ca.", "1"),
    "ssl-https-verify-host": ("Certificates are always checked: give --tls-ca.", "1", "2"),
    **dict.fromkeys(["ssl-https-client-certificate-type", "ssl-https-private-key-type"], ("Convert it to PEM.", "pem")),
}
SWITCHES = {
    *("async", "sync", "streaming", "verbose", "extra-verbose", "verbose-csv", "collect-metrics", "ssl-grpc-use-ssl"),
    *("binary-search", "fixed-schedule", "serial-sequences", "enable-mpi", "z", "d"),
}
NAMES = {
    *(*_SHORT.values(), *_RENAMED, *_NEEDLESS, *_UNSUPPORTED, *SWITCHES),
    *("concurrency-range", "request-rate-range", "request-intervals", "percentile", "string-data", "string-length"),
    *("measurement-mode", "measurement-request-count", "request-count", "shared-memory"),
}


@dataclass
class Translation:
    """`flags` are ours. The rest has no flag of ours."""

    flags: dict[str, str | None] = field(default_factory=dict)
    defaults: dict[str, str] = field(default_factory=dict)  # For flags that the user leaves out.
    notes: list[str] = field(default_factory=list)
    model: str | None = None
    report: Path | None = None
    verbose_report: bool = False
    reports_gpu: bool = False
    percentile: int | None = None
    threshold_ms: float = math.inf  # The levels end with the first whose latency is above it.
    least_requests: int = 0
    intervals: Path | None = None
    text: str | None = None
    text_length: int | None = None
    tls: bool = False


class Command(GroupedHelp):
    """Takes perf_analyzer's options beside its own, and leaves their `Translation` as the context's object."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with_values = {flag for each in self.params if not getattr(each, "is_flag", True) for flag in each.opts}
        theirs, ours = _separate(args, with_values)
        ctx.obj = translation = translate(theirs)
        typed = {word.partition("=")[0] for word in ours}
        if twice := next((flag for flag in translation.flags if flag in typed - {"--input-data"}), None):
            raise RepotoolError(f"{twice} is given, and so is perf_analyzer's option for the same.", "Keep one.")
        flags = {flag: value for flag, value in translation.defaults.items() if flag not in typed} | translation.flags
        words = [flag if value is None else f"{flag}={value}" for flag, value in flags.items()]
        for note in translation.notes:
            stderr.print(f"note: {note}")
        return super().parse_args(ctx, [*words, *ours, *([translation.model] if translation.model else [])])


def _separate(args: Sequence[str], ours_with_values: set[str]) -> tuple[dict[str, str], list[str]]:
    """perf_analyzer's options by name, and the other words."""
    theirs, ours, words = dict[str, str](), list[str](), list(args)
    while words:
        word = words.pop(0)
        flag, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
        name = flag[2:] if flag.startswith("--") and len(flag) > 3 else _SHORT.get(flag, "")
        if name == "shared-memory" and not value and words[:1] not in (["none"], ["system"], ["cuda"]):
            ours.append(word)  # Our own, which takes no value.
        elif name not in NAMES or flag in ours_with_values:
            ours.append("--help" if word in ("-h", "-?") else word)
            ours += [words.pop(0)] if word in ours_with_values and words else []
        elif name in SWITCHES:
            if value and flag.startswith("--"):
                raise RepotoolError(f"{flag} takes no value.", f"Write {flag} alone, or leave it out.")
            theirs[name] = ""
            words[:0] = [f"-{value}"] if value else []
        elif flag != word or words:
            theirs[name] = value if flag != word else words.pop(0)
        else:
            raise RepotoolError(f"{flag} has no value.", "Give one after it.")
    return theirs, ours


def translate(options: Mapping[str, str]) -> Translation:
    """`options` has values by their `NAMES`. Each is used, noted or refused."""
    if refusals := list(_refusals(options)):
        flags, helps = zip(*refusals, strict=True)
        raise RepotoolError(f"Not supported: perf_analyzer's {', '.join(flags)}.", " ".join(dict.fromkeys(helps)))
    result = Translation(
        flags={_RENAMED[name]: value for name, value in options.items() if name in _RENAMED},
        notes=[f"{_flag(name)} has no effect: {_NEEDLESS[name]}." for name in options if name in _NEEDLESS],
        model=options.get("model-name"),
        report=Path(options["latency-report-file"]) if "latency-report-file" in options else None,
        verbose_report="verbose-csv" in options,
        reports_gpu="collect-metrics" in options,
        percentile=None if options.get("percentile", "-1") == "-1" else _count(options, "percentile", 1, 99),
        threshold_ms=_count(options, "latency-threshold") or math.inf,
        intervals=Path(options["request-intervals"]) if "request-intervals" in options else None,
        text=options.get("string-data"),
        text_length=_count(options, "string-length", 1, 1 << 24) if "string-length" in options else None,
        tls="ssl-grpc-use-ssl" in options,
    )
    if "z" in options:
        result.flags["--input-data"] = "zero"
    if options.get("shared-memory") == "system":
        result.flags["--shared-memory"] = None
    for name, flag in (("concurrency-range", "--concurrency"), ("request-rate-range", "--rate")):
        if name in options:
            result.flags[flag] = _levels(options[name], name, result.threshold_ms)
    if "request-rate-range" in options:
        result.defaults["--arrivals"] = "constant"
    _set_length(options, result)
    return result


def _refusals(options: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    limited = _UNSUPPORTED | {
        "shared-memory": ("Use --shared-memory system.", "none", "system"),
        "measurement-mode": ("Use time_windows or count_windows.", "time_windows", "count_windows"),
    }
    for name, value in options.items():
        if name in limited and value.lower() not in limited[name][1:]:
            yield f"{_flag(name)} {value}" if limited[name][1:] else _flag(name), limited[name][0]


def _set_length(options: Mapping[str, str], result: Translation) -> None:
    by_count = options.get("measurement-mode") == "count_windows"
    if requests := _count(options, "request-count"):
        result.least_requests, result.defaults["--duration"] = requests, "1s"
        result.notes.append(f"--request-count: runs are timed, so each has at least {requests} requests.")
        unused = ["measurement-interval", "measurement-request-count"]
    elif by_count:
        result.least_requests = _WINDOWS * (_count(options, "measurement-request-count") or 50)
        result.defaults["--duration"], unused = f"{_WINDOWS}s", ["measurement-interval"]
    else:
        unused = ["measurement-request-count"]
        if "measurement-interval" in options:
            result.flags["--duration"] = f"{_WINDOWS * _count(options, 'measurement-interval', 1)}ms"
        elif result.intervals:
            result.defaults["--duration"] = f"{_WINDOWS * 5}s"
    result.notes += [f"{_flag(name)} has no effect in this measurement mode." for name in unused if name in options]


def _levels(text: str, name: str, threshold_ms: float) -> str:
    """Its step is 1 where none is given, and an end of 0 leaves the end to the threshold."""
    try:
        start, *rest = map(float, text.split(":"))
        end, step = [*rest, *(start, 1.0)[len(rest) :]]
    except ValueError:
        raise RepotoolError(f"--{name} {text!r} is not understood.", "Write START, or START:END[:STEP].") from None
    if not end and threshold_ms == math.inf:
        raise RepotoolError(f"--{name} {text} has no end.", "Give one, or a --latency-threshold.")
    return ":".join(f"{number:.12g}" for number in (start, end or start + (MOST_LEVELS - 1) * step, step))


def _count(options: Mapping[str, str], name: str, least: int = 0, most: int = 10**9) -> int:
    text = options.get(name, "0")
    if not (text.isdecimal() and least <= int(text) <= most):
        raise RepotoolError(f"{_flag(name)} {text!r} is not understood.", f"Give a whole number, {least} to {most:,}.")
    return int(text)


def _flag(name: str) -> str:
    return f"-{name}" if len(name) == 1 else "-v" if name == "verbose" else f"--{name}"
