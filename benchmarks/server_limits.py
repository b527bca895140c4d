"""How long other clients wait while requests past each limit keep coming, with the server's memory capped.

The limits are the defaults, but for `--max-request-size`. Exits 1 if a wait reaches a second, or an answer is wrong.
Usage: python -m benchmarks.server_limits [PART-OF-A-NAME...]
"""

import resource
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.support.past_limits import Refused, in_content, in_size
from tests.support.served_models import Client, row, write_adder
from tests.support.server import RunningServer, running_server

SENDERS, SECONDS = 4, 2
ROOM = 1536 << 20  # Beyond what the idle server has.


def trial(server: RunningServer, name: str, refused: Refused) -> bool:
    clients, process = [Client(server, protocol) for protocol in ("http", "grpc")], psutil.Process(server.process.pid)
    end, longest, memory, is_right = time.monotonic() + SECONDS, 0.0, 0, True

    patience = {"http": {}, "grpc": {"client_timeout": 60}}

    def keep_sending() -> list[str]:
        answers = [refused.send(server)]
        while time.monotonic() < end:
            answers.append(refused.send(server))
        return answers

    with ThreadPoolExecutor(SENDERS) as pool:
        senders = [pool.submit(keep_sending) for _ in range(SENDERS)]
        while not all(sender.done() for sender in senders):
            for client in clients:
                started = time.monotonic()
                is_right &= client.infer("add", row(1), **patience[client.protocol]).as_numpy("y").item() == 2
                longest = max(longest, time.monotonic() - started)
            memory = max(memory, process.memory_info().rss)
            time.sleep(0.02)
    answers = [answer for sender in senders for answer in sender.result()]
    no_room = sum("too little memory" in answer for answer in answers)
    wrong = [answer for answer in answers if refused.words not in answer and "too little memory" not in answer]
    print(
        f"{name}: {len(answers)} refused, {no_room} of them for memory; others waited at most {longest * 1000:.0f} ms; "
        f"the server held at most {memory >> 20} MiB",
        *wrong[:1],
        flush=True,
    )
    return is_right and longest < 1 and not wrong


def main(chosen: list[str]) -> bool:
    groups = {
        "200 kB": lambda: in_content(200_000),
        "60 MB": lambda: in_content(60_000_000),
        "size": lambda: in_size(100, 500),
    }
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        write_adder(Path(scratch), "add", 1)
        with running_server(scratch, "--max-request-size=128MiB") as server:
            process = psutil.Process(server.process.pid)
            cap = process.memory_info().data + ROOM
            process.rlimit(resource.RLIMIT_DATA, (cap, cap))
            for group, make in groups.items():
                for name, refused in make().items():
                    if not chosen or any(part in f"{group}, {name}" for part in chosen):
                        results.append(trial(server, f"{group}, {name}", refused))
            return all(results) and "Traceback" not in server.log()


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
