"""The options that `perf` shares with the commands above it."""

from pathlib import Path
from typing import Annotated

from typer import Option

from perf.endpoint import Protocol

# The groups of --help.
INPUTS, LIMITS, SERVER = "Inputs", "Other limits", "Server"
TOKENS, REPEATING = "Language models", "Repeating a run"

ProtocolOption = Annotated[
    Protocol | None, Option("--protocol", "-i", help="[default: http]", case_sensitive=False, rich_help_panel=SERVER)
]
Shapes = Annotated[
    list[str] | None,
    Option(
        "--shape",
        metavar="NAME:D1,D2",
        help="An input's sizes, without the batch axis. A size such as 16-128 varies between requests.",
        rich_help_panel=INPUTS,
    ),
]
InputData = Annotated[
    Path | None,
    Option(
        help="Real inputs: .npz, .npy, .jsonl, .csv, .txt, or perf_analyzer's .json. [default: synthetic]",
        rich_help_panel=INPUTS,
    ),
]
BatchSize = Annotated[int, Option("--batch-size", "-b", min=1, help="Rows in each request.", rich_help_panel=INPUTS)]
SloP50 = Annotated[
    list[str] | None, Option(metavar="DURATION", help="A limit on the median latency.", rich_help_panel=LIMITS)
]
SloP95 = Annotated[list[str] | None, Option(metavar="DURATION", help="A limit on p95 latency, such as 50ms.")]
SloP99 = Annotated[list[str] | None, Option(metavar="DURATION", help="A limit on p99 latency.", rich_help_panel=LIMITS)]
Headers = Annotated[
    list[str] | None,
    Option("--header", "-H", metavar="'NAME: VALUE'", help="Sent with every request.", rich_help_panel=SERVER),
]
TlsCa = Annotated[
    Path | None, Option(help="Use TLS, and trust the authority in this PEM file.", rich_help_panel=SERVER)
]
TlsCert = Annotated[Path | None, Option(help="Use TLS, with this client certificate.", rich_help_panel=SERVER)]
TlsKey = Annotated[Path | None, Option(help="The key of --tls-cert.", rich_help_panel=SERVER)]
MetricsUrl = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Read GPU figures from the server's metrics.", rich_help_panel=SERVER)
]
Seed = Annotated[int, Option(min=0, help="Fixes the arrivals and the synthetic inputs.", rich_help_panel=REPEATING)]

# For language models.
SloTtftP95 = Annotated[
    list[str] | None, Option(metavar="DURATION", help="A limit on p95 time to first token.", rich_help_panel=TOKENS)
]
SloTtftP99 = Annotated[list[str] | None, Option(metavar="DURATION", help="The same at p99.", rich_help_panel=TOKENS)]
SloItlP95 = Annotated[
    list[str] | None, Option(metavar="DURATION", help="A limit on p95 inter-token latency.", rich_help_panel=TOKENS)
]
SloItlP99 = Annotated[list[str] | None, Option(metavar="DURATION", help="The same at p99.", rich_help_panel=TOKENS)]
PromptTokens = Annotated[
    str | None,
    Option(
        metavar="N|LOW-HIGH|MEAN~DEV",
        help="The length of a language model's made-up prompts. [default: 128]",
        rich_help_panel=TOKENS,
    ),
]
OutputTokens = Annotated[
    str | None,
    Option(metavar="N|LOW-HIGH|MEAN~DEV", help="The length of its answers. [default: 64]", rich_help_panel=TOKENS),
]
TokenizerOption = Annotated[
    str | None,
    Option(
        "--tokenizer", metavar="NAME_OR_DIR", help="Counts tokens where the server doesn't.", rich_help_panel=TOKENS
    ),
]
Extra = Annotated[
    str | None, Option(metavar="JSON", help="Sampling parameters to add to each request.", rich_help_panel=TOKENS)
]
