"""The process that tidies up after a `files.FileChange`, and undoes one that stopped half way.

No system call renames several files at once, and a process can't tidy up after SIGKILL. So the writer tells this
process of each thing before it does it. Their pipe closes when the writer is done or dead, and only then does this act.

It runs as a script, without site-packages, so that it starts in a few milliseconds.
"""

import marshal
import os
import signal
import sys
from contextlib import suppress

# The staged file or folder (None for a removal), its target, and the copy of what was there (None if nothing was).
Rename = tuple[str | None, str, str | None]


def discard(path: str) -> None:
    with suppress(OSError):
        if os.path.islink(path) or not os.path.isdir(path):
            os.unlink(path)
            return
        for name in os.listdir(path):
            discard(os.path.join(path, name))
        os.rmdir(path)


def _undo(renames: list[Rename]) -> None:
    for staged, target, backup in reversed(renames):
        if staged and os.path.lexists(staged):
            continue
        if backup:
            os.replace(backup, target)
        elif staged:
            os.replace(target, staged)


def _main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A service manager sends it to every process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    scratch: list[str] = []
    folders: list[str] = []
    renames: list[Rename] = []
    with suppress(EOFError):
        while True:
            more_scratch, more_folders, renames = marshal.load(sys.stdin.buffer)
            scratch += more_scratch
            folders += more_folders
    _undo(renames)  # If it fails, the copies stay.
    for path in scratch:
        discard(path)
    for folder in reversed(folders):
        with suppress(OSError):
            os.rmdir(folder)  # Only if nothing went into it.


if __name__ == "__main__":
    _main()
