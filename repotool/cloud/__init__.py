"""Repositories in object stores. A local path costs nothing here: the stores' packages are imported only for a URL."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from repotool.cloud.copies import refresh_copies, with_urls
from repotool.cloud.urls import is_url
from repotool.errors import RepotoolError

__all__ = ["is_url", "local_repository", "refresh_copies", "refuse_url", "with_urls"]


@contextmanager
def local_repository(argument: str, *, lazy: bool = False, models: Collection[str] = ()) -> Iterator[Path]:
    """The path of a repository, a model's folder or a model file: for a URL, of a copy that lasts for the block.

    Take `argument` from the command line as a `str`, since a `Path` turns `s3://` into `s3:/`. Within the block,
    whatever is printed or raised names the URL in place of the copy.

    With `lazy`, nothing is downloaded: the bytes come as they are read, and only through `open` or `read_bytes` of
    the path and its descendants, never through their names. Otherwise `models` may say which ones are needed.
    """
    if not is_url(argument):
        yield Path(argument)
        return
    from repotool.cloud.opening import open_copy

    with open_copy(argument, lazy, models) as path:
        yield path


def refuse_url(argument: str | Path, action: str) -> None:
    """For whatever would change the user's files."""
    if isinstance(argument, Path):
        argument = re.sub(r"^(s3|gs|as):/", r"\1://", argument.as_posix())
    if is_url(argument):
        raise RepotoolError(
            f"{action} changes files, and repotool never writes to {argument}.",
            "Run it on a local copy of the repository, then upload that.",
        )
