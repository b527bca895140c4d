"""Counting tokens where the server doesn't."""

from pathlib import Path

from repotool.errors import RepotoolError
from repotool.extras import require
from repotool.llm.checkpoint import is_hub_name

_FILE = "tokenizer.json"


class Tokenizer:
    def __init__(self, location: str) -> None:
        """`location` is a Hugging Face name, a folder, or a tokenizer.json."""
        library = require("tokenizers", "llm", "Counting tokens")
        path = Path(location).expanduser()
        try:
            if path.exists() or not is_hub_name(location):
                self._tokenizer = library.Tokenizer.from_file(str(path / _FILE if path.is_dir() else path))
            else:
                self._tokenizer = library.Tokenizer.from_pretrained(location)
        except Exception as error:  # The library raises nothing narrower.
            raise RepotoolError(
                f"The tokenizer {location} could not be read: {str(error).strip().splitlines()[0][:200]}",
                f"Give --tokenizer a Hugging Face name, or a folder that holds {_FILE}.",
            ) from error
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))
