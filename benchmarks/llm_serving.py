"""The chat sample on the embedded server: is its text right, and does it batch continuously?

python -m benchmarks.llm_serving
"""

import json
import statistics
import threading
import time
from pathlib import Path

from tests.support.generating import Direct, stream, streamed_text
from tests.support.server import running_server

SAMPLE = Path(__file__).parent.parent / "sample_repos/chat"
MODEL = "smollm2"
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n",
    "Gr\N{LATIN SMALL LETTER U WITH DIAERESIS}ezi! \N{SNOWMAN} In Japanese, thank you is written",
]
TOKENS = 32
ROUNDS = 3


def token_times(server, prompt, tokens, times):
    for _ in stream(server, MODEL, prompt, max_tokens=tokens, temperature=0, ignore_eos=True):
        times.append(time.monotonic())


def tokens_per_second(server, streams, round_number):
    times = []
    prompts = [f"Story {round_number}.{streams}.{index}: once upon a time" for index in range(streams)]
    threads = [threading.Thread(target=token_times, args=(server, each, TOKENS, times)) for each in prompts]
    start = time.monotonic()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return len(times) / (time.monotonic() - start)


def late_arrival(server):
    """When the late request got its first token, and when the early one ended, from the late one's start."""
    early, late = [], []
    thread = threading.Thread(target=token_times, args=(server, PROMPTS[0], 2 * TOKENS, early))
    thread.start()
    while len(early) < 4 and thread.is_alive():
        time.sleep(0.005)
    start = time.monotonic()
    token_times(server, PROMPTS[1], 2, late)
    thread.join()
    return late[0] - start, early[-1] - start


def main():
    with running_server(SAMPLE, "--device=cpu") as server:
        served = [streamed_text(server, MODEL, prompt, max_tokens=TOKENS, temperature=0) for prompt in PROMPTS]
        first, end = late_arrival(server)
        rounds = [[tokens_per_second(server, streams, number) for streams in (1, 8)] for number in range(ROUNDS)]
    one, eight = map(statistics.median, zip(*rounds, strict=True))
    print(f"A late request had its first token after {first:.2f} s; the one under way ended after {end:.2f} s.")
    print(f"One stream: {one:.1f} tokens/s. Eight: {eight:.1f} tokens/s, {eight / one:.2f} times as many.", flush=True)
    direct = Direct(json.loads((SAMPLE / MODEL / "1/model.json").read_text())["model"])
    equal = sum(text == direct.greedy(prompt, TOKENS) for prompt, text in zip(PROMPTS, served, strict=True))
    print(f"Streamed greedy text equals that of transformers for {equal} of {len(PROMPTS)} prompts.")


if __name__ == "__main__":
    main()
