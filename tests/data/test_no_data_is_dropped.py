"""A file gives back every sample, or is refused with its line."""

import csv
import json
import logging
import re
from itertools import islice

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, event, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from repotool.data.arrival_times import read_arrival_times
from repotool.data.prompts import read_prompts
from repotool.errors import RepotoolError
from repotool.tensors.datatypes import DataType
from repotool.tensors.spec import TensorSpec
from tests.support.samples import read_samples

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
PIECES = ["a", "text", "label", "prompt", " ", ",", ";", "\t", "|", '"', "\n", "#", "0", "1.5", "é", "NA"]
TEXTS = st.lists(st.lists(st.sampled_from(PIECES), max_size=5).map("".join), min_size=1, max_size=30)
SHAPES = array_shapes(min_dims=2, max_dims=2, max_side=5)
FLOATS = st.floats() | st.sampled_from([np.nan, 0, 1, 1.125])
NUMBERS = arrays(np.int64, SHAPES, elements=st.integers(-2, 3)) | arrays(np.float64, SHAPES, elements=FLOATS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


def numbers(path, width=-1):
    spec = TensorSpec("x", DataType.FP64, (-1, width))
    return [sample["x"].tolist() for sample in read_samples(path, [spec], batched=True)]


def texts(path, width=1):
    spec = TensorSpec("text", DataType.BYTES, (-1, width))
    return [item.decode() for sample in read_samples(path, [spec], batched=True) for item in sample["text"]]


def prompts(path):
    return [text for text, *_ in read_prompts(path)]


def whole_or_refused(read, path, expected):
    try:
        found = read(path)
    except RepotoolError as error:
        event("refused")
        assert re.search(r"line \d+|:\d+:|without data: \d+", error.cause)
    else:
        np.testing.assert_equal(found, expected)


def written(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return folder / name


@seeded
@given(TEXTS, st.sampled_from(",;\t|"), st.booleans(), st.booleans(), st.sampled_from([texts, prompts]), st.data())
def test_texts_from_pandas_or_a_spreadsheet(folder, rows, separator, index, labelled, read, data):
    frame = pd.DataFrame({"text": rows} | ({"label": range(len(rows))} if labelled else {}))
    path = folder / ("a.tsv" if separator == "\t" else "a.csv")
    assume(labelled or index or separator in ",\t")  # Nothing in a lone column shows another separator.
    frame.to_csv(
        path,
        sep=separator,
        index=index,
        quoting=data.draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
        lineterminator=data.draw(st.sampled_from(["\n", "\r\n"])),
        encoding=data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])),
    )
    whole_or_refused(read, path, rows)


@seeded
@given(NUMBERS, st.sampled_from(",;\t"), st.sampled_from(["", "x_", "feature "]), st.booleans(), st.booleans())
def test_numbers_from_pandas(folder, array, separator, prefix, header, index):
    # pandas titles a lone column 0. Above integers nothing tells that from a sample, so it is kept, and said.
    gains_zero = header and not (prefix or index) and array.shape[1] == 1 and array.dtype.kind == "i"
    frame = pd.DataFrame(array).add_prefix(prefix)
    decimal = "," if separator == ";" and array.shape[1] > 1 else "."
    frame.to_csv(folder / "a.csv", sep=separator, header=header, index=index and header, decimal=decimal)
    whole_or_refused(numbers, folder / "a.csv", [[0], *array.tolist()] if gains_zero else array.tolist())


@seeded
@given(st.lists(st.floats(0, 1e4) | st.just(np.nan), min_size=1, max_size=30), st.booleans(), st.data())
def test_times_from_pandas(folder, times, index, data):
    origin, name = data.draw(st.sampled_from([(0, "time"), (1.7e9, "time"), (1.7e9, "when"), (1.7e9, None)]))
    series = pd.Series(times, name=name) + origin
    series.to_csv(folder / "a.csv", index=index)
    whole_or_refused(read_arrival_times, folder / "a.csv", series.tolist())


@seeded
@given(NUMBERS, st.booleans(), st.sampled_from([",.", ";,", "\t."]), st.integers(0, 2), st.integers(0, 2))
def test_numbers_from_a_spreadsheet(folder, array, titled, marks, spare_rows, spare_columns):
    """It writes 7 for 7.0, and pads every line to the cells that were ever used."""
    assume(np.isfinite(array).all() and (array.shape[1] + spare_columns > 1 or marks[1] == "."))
    rows = [[repr(value).removesuffix(".0").upper().replace(".", marks[1]) for value in row] for row in array.tolist()]
    rows = [["Export"], [], list("abcde"[: array.shape[1]]), *rows] if titled else rows
    lines = [
        marks[0].join(row + [""] * (array.shape[1] + spare_columns - len(row))) for row in rows + [[]] * spare_rows
    ]
    path = written(folder, "a.csv", "\ufeff" + "\r\n".join(lines) + "\r\n")
    whole_or_refused(lambda path: numbers(path, array.shape[1]), path, array.tolist())


@seeded
@given(
    NUMBERS, st.sampled_from(", \t"), st.sampled_from(["%.18e", "%s"]), st.booleans(), st.sampled_from(["csv", "txt"])
)
def test_numbers_from_numpy(folder, array, separator, form, header, ending):
    titles = separator.join("abcde"[: array.shape[1]]) if header else ""
    np.savetxt(folder / f"a.{ending}", array, form, separator, header=titles)
    whole_or_refused(numbers, folder / f"a.{ending}", array.tolist())


@seeded
@given(TEXTS, st.sampled_from([None, 1]), st.sampled_from([1, -1]))
def test_json_in_every_layout(folder, rows, indent, width):
    objects = [{"text": row} for row in rows]
    layouts = [json.dumps(each, indent=indent) for each in (rows, objects, {"data": objects})]
    for text in (*layouts, "\n".join(json.dumps(each, indent=indent) for each in objects)):
        assert texts(written(folder, "a.json", text), width) == rows


@pytest.mark.parametrize(
    ("name", "text", "read", "expected"),
    [
        ("a.tsv", 'text\tlabel\n"Yes," she said\t1\n5" disk\t0\n', texts, ['"Yes," she said', '5" disk']),
        ("a.tsv", 'text\tlabel\n"two\nlines"\t1\n', texts, ["two\nlines"]),
        ("a.csv", "text\nfine\ntext;more\n", texts, ["fine", "text;more"]),
        ("a.csv", "inf 2\n3 4\n", numbers, [[np.inf, 2], [3, 4]]),
        ("a.tsv", "text\none, two\n", texts, ["one, two"]),
        ("a.csv", 'label,text\n1, indented\n2,""\n', texts, [" indented", ""]),
        ("a.csv", 'label, text\n1, "a, b"\n', texts, ["a, b"]),
        ("a.csv", "Reviews\n\ntext\nfine\n", texts, ["fine"]),
        ("a.csv", "Prices\nlow,high\n1,2\n", numbers, [[1, 2]]),
        ("a.csv", "0,1\n0.0,1.0\n", numbers, [[0, 1]]),
        ("a.csv", "true,false\n1,1\n", numbers, [[1, 0], [1, 1]]),
        ("a.csv", "1 2\n3 4\n", numbers, [[1, 2], [3, 4]]),
        ("a.csv", "# x_0,x_1\n1,2\n", numbers, [[1, 2]]),
        ("a.txt", "# low high\n1 2\n", numbers, [[1, 2]]),
        ("a.csv", "a,b\n1.5,2\n,\n3,4\n,\n", numbers, [[1.5, 2], [3, 4]]),
        ("a.csv", "0\n1\n", numbers, [[0], [1]]),
        ("a.csv", "a;b\n1,5;2,125\n", numbers, [[1.5, 2.125]]),
        ("a.txt", "0\n  \n1.5\n", read_arrival_times, [0, 1.5]),
        ("a.csv", ",0\n0,5.5\n1,7.5\n", read_arrival_times, [5.5, 7.5]),
        ("a.json", "[[1, 2], [3]]", numbers, [[1, 2], [3]]),
        ("a.json", "[1, 2]", numbers, [[1, 2]]),
        ("a.json", '["a", "b"]', prompts, ["a", "b"]),
        ("a.csv", "time,model\n0.5,a\n2,b\n", read_arrival_times, [0.5, 2]),
        ("a.csv", ",id,Timestamp\n0,7,1\n1,8,3\n", read_arrival_times, [1, 3]),
        ("a.log", "# From the gateway\n0\t128\n1.5\t64\n", read_arrival_times, [0, 1.5]),
        ("a.log", "1970-01-01 00:00:01,250Z\n", read_arrival_times, [1.25]),
        ("a.log", "a,1970-01-01T00:00:01+00:00\n", read_arrival_times, [1]),
    ],
)
def test_an_ordinary_file_gives_every_sample(folder, name, text, read, expected):
    assert read(written(folder, name, text)) == expected


@pytest.mark.parametrize(
    ("name", "text", "read", "line"),
    [
        ("a.csv", 'price\n"1,234.50"\n20.5\n', numbers, 2),
        ("a.csv", "price\nunknown\n20.5\n", numbers, 2),
        ("a.csv", "#N/A\n20.5\n", numbers, 1),
        ("a.csv", "$5,12 kg\n1,2\n", numbers, 1),
        ("a.csv", "0,1\n1,0\n", numbers, 1),
        ("a.csv", "1,2,\n3,4,5\n", lambda path: numbers(path, 2), 2),
        ("a.csv", "1,2\nx_0,x_1\n3,4\n", numbers, 1),
        ("a.csv", "a,b\n1.0,2.5\n,\n", numbers, 3),
        ("a.csv", "1,2,\n3,4,\n", numbers, 1),
        ("a.csv", "0\n1.0\n", numbers, 1),
        ("a.csv", "x_0,x_2\n1,2\n", numbers, 1),
        ("a.csv", "a;b\n1,5;12.000\n", numbers, 2),
        ("a.txt", "#N/A\n1\n", numbers, 1),
        ("a.csv", "0\n1700000000.5\n", read_arrival_times, 1),
        ("a.csv", "0\n0.0\n0.5\n", read_arrival_times, 1),
        ("a.csv", "hello\ntext\nworld\n", texts, 1),
        ("a.csv", "text\nhello\ntext\n", texts, 3),
        ("a.tsv", 'text\tlabel\n" a\t1\nb\t0\nc "\t1\n', texts, 2),
        ("a.tsv", 'prompt\tlabel\n" a\t1\nb\t0\nc "\t1\n', prompts, 2),
        ("a.txt", "1\n#N/A\n2\n", read_arrival_times, 2),
        ("a.txt", "#REF!\n1\n2\n", read_arrival_times, 1),
        ("a.txt", "1,5\n2,25\n", read_arrival_times, 1),
    ],
)
def test_a_doubtful_line_is_named(folder, name, text, read, line):
    with pytest.raises(RepotoolError, match=rf"{name}(, line |:){line}:"):
        read(written(folder, name, text))


def test_what_was_read_and_skipped_is_said(folder, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("repotool.data"), "propagate", True)
    caplog.set_level(logging.INFO, "repotool.data")
    path = written(folder, "a.csv", "Prices\nlow,high\n1,2\n,\n3,4\n")
    numbers(path)
    list(islice(read_samples(path, [TensorSpec("x", DataType.FP32, (-1, 2))], batched=True), 1))
    # Once a command has run in this process, pytest hears each record twice.
    assert list(dict.fromkeys(caplog.messages)) == [
        f"Read 2 samples from {path}; line 2 is the header; skipped 2 lines without data: 1, 4.",
        f"Read 1 sample from the start of {path}; line 2 is the header; skipped 1 line without data: 1.",
    ]
