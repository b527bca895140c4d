import pytest

from repotool.errors import RepotoolError
from repotool.output.spreadsheet import to_csv
from repotool.units import parse_duration, parse_size


@pytest.mark.parametrize("text", ["50ms", "0.05s", "50000us", "50 ms", " 50MS ", ".05sec", "50000\N{MICRO SIGN}s"])
def test_a_duration_may_be_typed_in_many_ways(text):
    assert parse_duration(text, "--slo-p95") == pytest.approx(0.05)


@pytest.mark.parametrize(("text", "size"), [("2GiB", 2 << 30), ("500 MB", 500_000_000), ("1.5kib", 1536)])
def test_sizes(text, size):
    assert parse_size(text, "--max-gpu-memory") == size


@pytest.mark.parametrize(
    ("text", "said"), [("50", "ambiguous"), ("fast", "not understood"), ("-5ms", "not understood")]
)
def test_a_bad_duration_names_its_flag(text, said):
    with pytest.raises(RepotoolError, match=f"--slo-p95 .*{said}.*50ms"):
        parse_duration(text, "--slo-p95")


def test_csv_keeps_text_as_text_and_numbers_as_numbers():
    rows = [{"name": '=HYPERLINK("x")', "change": -1.5, "count": 3}, {"name": "a,b", "change": None, "count": None}]
    assert to_csv(rows) == 'name,change,count\n"\'=HYPERLINK(""x"")",-1.5,3\n"a,b",,\n'
