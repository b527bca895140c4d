"""The label files of a config's outputs. Triton cuts one at each LF, and passes on every other byte."""

import codecs
import posixpath

from repotool.repository.folders import exists, list_folder
from repotool.repository.model import Model
from repotool.spelling import near_miss
from repotool.validate.rule import ERROR, WARNING, Diagnostics, Rule
from repotool.validate.rules.layout import UNREADABLE_PATH

MISSING_LABELS = Rule(
    "missing-labels",
    ERROR,
    "`label_filename` names a file that is not in the model's folder.",
    "Put the file beside config.pbtxt, not in a version's folder.",
)
LABEL_COUNT = Rule(
    "label-count",
    WARNING,
    "The label file has another number of lines than the output has classes, so labels come out shifted or blank.",
    "Give one label on each line, in the order of the classes.",
)
LABEL_ENCODING = Rule(
    "label-encoding",
    WARNING,
    "The label file has CRLF or CR line ends or a byte-order mark, or is not UTF-8. Triton keeps those bytes in the "
    "labels that it returns.",
    "Save it as UTF-8 with LF line ends, and no byte-order mark.",
)
_LARGEST_LABEL_FILE = 64 << 20


def check_labels(model: Model) -> Diagnostics:
    for index, output in enumerate(model.config.output):
        if output.label_filename:
            yield from _check_output(model, index)


def _check_output(model: Model, index: int) -> Diagnostics:
    output, where = model.config.output[index], ("output", index, "label_filename")
    name = output.label_filename
    path = model.folder / name.lstrip("/")
    if posixpath.normpath(f"/parent/{model.name}/{name}").split("/")[1:3] != ["parent", model.name]:
        yield MISSING_LABELS.at(model, where, f"'{name}' is outside the model's folder, which Triton refuses.")
    elif not exists(path):
        near = near_miss(name, list_folder(model.folder).files, least=0.7)
        help = f"Did you mean '{near}'?" if near else None
        yield MISSING_LABELS.at(model, where, f"The label file '{name}' is not in {model.folder}.", help)
    elif path.is_file() and path.stat().st_size < _LARGEST_LABEL_FILE:
        try:
            with path.open("rb") as file:
                content = file.read()
        except OSError as error:
            yield UNREADABLE_PATH.at(model, path, f"The label file can't be read: {error.strerror}.")
            return
        count = len(content.rstrip().splitlines())
        if fault := _encoding_fault(content):
            yield LABEL_ENCODING.at(model, path, f"The label file {name} {fault}.")
        elif len(output.dims) == 1 and output.dims[0] > 1 and count != output.dims[0]:
            message = f"{name} has {count} labels, but '{output.name}' has {output.dims[0]} classes."
            yield LABEL_COUNT.at(model, where, message)


def _encoding_fault(content: bytes) -> str:
    if b"\0" in content or content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "is UTF-16 or UTF-32, so its labels come out garbled"
    if content.startswith(codecs.BOM_UTF8):
        return "starts with a byte-order mark, which becomes a part of the first label"
    if b"\r\n" in content:
        return "has CRLF line ends, so each label ends in a carriage return"
    if b"\r" in content:
        return "has CR line ends, so its lines are read as one label"
    try:
        content.decode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        return f"is not UTF-8 in line {line}, so a client can't read that label as text"
    return ""
