"""The fixtures' verdicts, put to the real Triton. `benchmarks/validate_differential.py` does so at scale."""

import pytest

from benchmarks.mutants import make_mutant
from benchmarks.triton_process import running_triton
from benchmarks.validate_differential import disagreement, triton_verdicts
from repotool.config.document import parse_document
from tests.config.spellings import CORNERS, UNLIKE_PYTHON
from tests.support.cli import program_or_skip
from tests.support.repositories import write_tree

pytestmark = pytest.mark.integration


def test_the_parser_accepts_what_tritons_does(tmp_path):
    program_or_skip("tritonserver")
    texts = [*UNLIKE_PYTHON, *CORNERS]
    write_tree(tmp_path, {f"m{index}/config.pbtxt": f'backend: "python"\n{text}' for index, text in enumerate(texts)})
    with running_triton(tmp_path, "--model-control-mode=explicit") as triton:
        # With no version to load, a config that parses fails later, and for that reason.
        parsed = {text: "failed to poll" not in triton.refusal(f"m{index}") for index, text in enumerate(texts)}
    assert {text: not parse_document(text).problems for text in texts} == parsed


def test_mutated_repositories_get_tritons_verdict(tmp_path):
    program_or_skip("tritonserver")
    verdicts = list(triton_verdicts([make_mutant(seed) for seed in range(12)], tmp_path, timeout=60))
    assert {refusal is None for _, refusal in verdicts} == {True, False}
    assert [disagreement(mutant, refusal, tmp_path) for mutant, refusal in verdicts] == [None] * 12
