"""JPEG and PNG files, each of which is one sample, as it is, for a model that decodes images."""

from collections.abc import Iterator
from pathlib import Path

from repotool.data.fitting import Expectation, Record
from repotool.data.input_file import InputFile
from repotool.errors import RepotoolError
from repotool.tensors.datatypes import DataType
from repotool.units import counted

ENDINGS = (".jpg", ".jpeg", ".png")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")


def visible_files(folder: Path) -> list[Path]:
    """macOS leaves a hidden `._photo.jpg` beside each photo."""
    files = (path for path in folder.rglob("*") if not path.is_dir())
    return sorted(path for path in files if not any(part.startswith(".") for part in path.relative_to(folder).parts))


def read_images(source: InputFile, expectation: Expectation) -> Iterator[Record]:
    """One file, or those of a folder. The name of a folder inside that is the label of its images."""
    spec = expectation.sole_input
    if spec is None or spec.datatype is not DataType.BYTES:
        raise RepotoolError(
            f"{source.path} holds images, and this model takes tensors.",
            "Give them to a pipeline, as `repotool init ORG/NAME` writes one, or save the pixels as .npz.",
        )
    files = visible_files(source.path) if source.path.is_dir() else [source.path]
    if others := [path for path in files if path.suffix.lower() not in ENDINGS]:
        source.notes.append(f"skipped {counted(len(others), 'file')} of another kind, such as {others[0].name}")
    for path in (path for path in files if path.suffix.lower() in ENDINGS):
        if not (data := path.read_bytes()).startswith(_SIGNATURES):
            raise RepotoolError(f"{path} is neither a JPEG nor a PNG file.", "Convert it to one, or remove it.")
        folders = path.relative_to(source.path).parts[:-1]
        yield Record(str(path), {spec.name: [data]}, label=folders[-1] if folders else None)
