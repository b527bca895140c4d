"""The values of `--format`. A command offers some of them, as `Literal[Format.TEXT, Format.JSON]`."""

from enum import StrEnum
from typing import Annotated, Literal

from typer import Option


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    CSV = "csv"
    MARKDOWN = "markdown"
    HTML = "html"
    SARIF = "sarif"
    GITHUB = "github"


FORMAT_OPTION = Option("--format", help="How to print the result.", case_sensitive=False)
TextOrJson = Annotated[Literal[Format.TEXT, Format.JSON], FORMAT_OPTION]
