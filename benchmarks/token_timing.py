"""What `perf` reports against servers whose tokens come at known times.

python -m benchmarks.token_timing
"""

import json
import tempfile
from pathlib import Path

from tests.support.cli import run_repotool
from tests.support.server import running_server
from tests.support.timed_streams import timed_openai_server, write_timed_model

TIMING = {"ttft": 0.2, "itl": 0.02}
LOAD = ["--rate", 10, "--duration", "3s", "--output-tokens", 32, "--format", "json"]


def report(label, *flags):
    result = json.loads(run_repotool("perf", "timed", *flags, *LOAD).stdout)
    errors = [
        f"{metric.upper()} {name} {result[f'{metric}_ms'][name] / (seconds * 1e3) - 1:+.1%}"
        for metric, seconds in TIMING.items()
        for name in ("p50", "p95")
    ]
    print(f"{label:<38}{', '.join(errors)}; {result['output_tokens_per_s']:.0f} tokens/s, {result['errors']} failed")


def main():
    for protocol, chunk in (("openai", 1), ("openai-completions", 4)):
        with timed_openai_server(**TIMING, chunk=chunk) as server:
            report(f"{protocol}, {chunk} in a chunk", "--url", server.url, "--protocol", protocol)
    with tempfile.TemporaryDirectory() as scratch, running_server(write_timed_model(Path(scratch))) as server:
        for protocol, chunk in (("http", 1), ("grpc", 4)):
            flags = ["--url", getattr(server, protocol), "--protocol", protocol]
            report(f"{protocol}, {chunk} in a chunk", *flags, "--extra", json.dumps(TIMING | {"chunk": chunk}))


if __name__ == "__main__":
    main()
