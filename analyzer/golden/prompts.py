"""The requests to record of a language model: a few short greedy generations."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from analyzer.golden.cases import Case, CaseStep
from perf.workload import ModelInterface
from repotool.data.prompts import Prompt, read_prompts
from repotool.llm.requests import GenerationRequest, generates_text, repeats_text, request_tensors, request_values

# Longer answers part ways between GPUs, where two tokens are nearly tied.
_TOKENS = 24
# Each is left unfinished, so that base and chat models alike go on from it.
_PROMPTS = (
    "The capital of Australia is",
    "def add(a, b):\n    ",
    "Question: What is 17 plus 25?\nAnswer:",
    "In French, \N{LEFT-POINTING DOUBLE ANGLE QUOTATION MARK} cr\N{LATIN SMALL LETTER E WITH GRAVE}me "
    "\N{RIGHT-POINTING DOUBLE ANGLE QUOTATION MARK} means",
    "The three things to check before a release are: 1.",
)


def is_language_model(model: ModelInterface) -> bool:
    return generates_text([spec.name for spec in model.inputs], model.decoupled)


def greedy_cases(model: ModelInterface, path: Path | None, count: int | None) -> Iterator[Case]:
    """From the user's file of prompts, or else from ours."""
    names = [spec.name for spec in model.inputs]
    # Responses that each repeat the text so far would join into a text that depends on timing.
    streamed = model.decoupled and not repeats_text(names)
    for number, (prompt, limit, _) in enumerate(read_prompts(path) if path else _own_prompts(count), 1):
        values = request_values(names, GenerationRequest(prompt, limit or _TOKENS, streamed))
        inputs = request_tensors(model.inputs, values)
        parameters = {name: value for name, value in values.items() if name not in inputs}
        yield Case(f"{path.stem if path else 'prompt'} {number}", [CaseStep(inputs, parameters=parameters)])


def _own_prompts(count: int | None) -> Iterator[Prompt]:
    numbered = (f"{number}. {prompt}" for number in itertools.count(1) for prompt in _PROMPTS)
    return (
        Prompt(each, None, {}) for each in itertools.islice(itertools.chain(_PROMPTS, numbered), count or len(_PROMPTS))
    )
