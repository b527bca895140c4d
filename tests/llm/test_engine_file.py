import pytest

from repotool.errors import RepotoolError
from repotool.llm.engine_file import read_engine_file
from tests.support.cli import run_repotool
from tests.support.language_models import write_vllm_model


def with_counts(folder, text):
    (folder / "model.yaml").write_bytes(text.encode())
    return read_engine_file(folder / "model.yaml").with_counts({"rows": 16})


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("rows:  # Why.\n  4\nmodel: m\n", "rows:  # Why.\n  16\nmodel: m\n"),
        ("rows:\nmodel: m\n", "rows: 16\nmodel: m\n"),
        ("other: &n 4\nrows: *n\n", "other: &n 4\nrows: 16\n"),
        ("# \N{SNOWMAN}\r\ninner:\r\n  rows: 4\r\n", "# \N{SNOWMAN}\r\ninner:\r\n  rows: 4\r\nrows: 16\r\n"),
        ('note: "a\nrows: 4"\n"rows": 4', 'note: "a\nrows: 4"\n"rows": 16'),
        ("  model: m  # Why.\n...\n", "  model: m  # Why.\n  rows: 16\n...\n"),
        ("{model: m}  # Why.\n", "{rows: 16, model: m}  # Why.\n"),
    ],
)
def test_a_count_is_set_and_nothing_else_changes(tmp_path, before, after):
    assert with_counts(tmp_path, before) == after


def test_a_count_that_another_key_shares_is_refused(tmp_path):
    with pytest.raises(RepotoolError, match="without changing something else"):
        with_counts(tmp_path, "rows: &n 4\nother: *n\n")


def test_a_diagnostic_quotes_the_engine_files_line(tmp_path):
    folder = write_vllm_model(tmp_path, model="org/name")
    (folder / "1" / "model.json").write_text('{"model": "org/name",' + "\n" * 30 + '"max_num_seq": 4}')
    assert '  31 | "max_num_seq": 4}' in run_repotool("validate", tmp_path).stdout
