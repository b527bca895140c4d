"""The options that `perf` shares with the commands above it."""

from pathlib import Path
from typing import Annotated

from typer import Option

from perf.endpoint import Protocol

ProtocolOption = Annotated[Protocol | None, Option("--protocol", "-i", help="[default: http]", case_sensitive=False)]
Shapes = Annotated[
    list[str] | None,
    Option(
        "--shape",
        metavar="NAME:D1,D2",
        help="An input's sizes, without the batch axis. A size such as 16-128 varies between requests.",
    ),
]
InputData = Annotated[
    Path | None,
    Option(help="Real inputs: .npz, .npy, .jsonl, .csv, .txt, or perf_analyzer's .json. [default: synthetic]"),
]
BatchSize = Annotated[int, Option("--batch-size", "-b", min=1, help="Rows in each request.")]
SloP50 = Annotated[list[str] | None, Option(metavar="DURATION", help="A limit on the median latency.")]
SloP95 = Annotated[list[str] | None, Option(metavar="DURATION", help="A limit on p95 latency, such as 50ms.")]
SloP99 = Annotated[list[str] | None, Option(metavar="DURATION", help="A limit on p99 latency.")]
Headers = Annotated[
    list[str] | None, Option("--header", "-H", metavar="'NAME: VALUE'", help="Sent with every request.")
]
TlsCa = Annotated[Path | None, Option(help="Use TLS, and trust the authority in this PEM file.")]
TlsCert = Annotated[Path | None, Option(help="Use TLS, with this client certificate.")]
TlsKey = Annotated[Path | None, Option(help="The key of --tls-cert.")]
MetricsUrl = Annotated[str | None, Option(metavar="HOST:PORT", help="Read GPU figures from the server's metrics.")]
Seed = Annotated[int, Option(min=0, help="Fixes the arrivals and the synthetic inputs.")]

# For language models.
SloTtftP95 = Annotated[list[str] | None, Option(metavar="DURATION", help="A limit on p95 time to first token.")]
SloTtftP99 = Annotated[list[str] | None, Option(metavar="DURATION", help="The same at p99.")]
SloItlP95 = Annotated[list[str] | None, Option(metavar="DURATION", help="A limit on p95 inter-token latency.")]
SloItlP99 = Annotated[list[str] | None, Option(metavar="DURATION", help="The same at p99.")]
PromptTokens = Annotated[
    str | None,
    Option(metavar="N|LOW-HIGH|MEAN~DEV", help="The length of a language model's made-up prompts. [default: 128]"),
]
OutputTokens = Annotated[
    str | None, Option(metavar="N|LOW-HIGH|MEAN~DEV", help="The length of its answers. [default: 64]")
]
TokenizerOption = Annotated[
    str | None, Option("--tokenizer", metavar="NAME_OR_DIR", help="Counts tokens where the server doesn't.")
]
Extra = Annotated[str | None, Option(metavar="JSON", help="Sampling parameters to add to each request.")]
