"""Users' files: opening text, and the one way to write. docs/files.md gives the rule."""

import errno
import hashlib
import io
import json
import marshal
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from repotool import rollback
from repotool.errors import RepotoolError

Content = str | bytes | Path  # Text, bytes, or a file to copy.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SCRATCH_SUFFIX = ".repotool.tmp"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Any Unicode encoding. Every kind of line ending reads as a newline, and a byte-order mark is dropped."""
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.peek(4)[:4])
        try:
            yield io.TextIOWrapper(raw, encoding)
        except UnicodeError as error:
            line = path.read_text(encoding, "replace").partition("\N{REPLACEMENT CHARACTER}")[0].count("\n") + 1
            raise RepotoolError(
                f"{path}, line {line}: the text is not {encoding.removesuffix('-sig').upper()}.",
                'Save it as UTF-8 (in Excel, "CSV UTF-8").',
            ) from error


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomically(path: Path, content: Content) -> None:
    write_together({path: content})


def write_together(contents: Mapping[Path, Content], new_folders: Iterable[Path] = ()) -> None:
    """Each of `new_folders` appears with all of its files at once."""
    first_names: dict[str, Path] = {}
    with changing_files() as change:
        for folder in new_folders:
            change.add_folder(folder)
        for path, content in contents.items():
            first = path if is_stream(path) else first_names.setdefault(os.path.realpath(path), path)
            if contents[first] != content:
                raise RepotoolError(
                    f"{first} and {path} are one file, and would get different contents. Nothing was changed.",
                    "Give each a file of its own.",
                )
            change.write(path, content)


@contextmanager
def changing_files() -> Iterator["FileChange"]:
    """What the block stages takes effect at its end, in that order: all of it, or none."""
    with ExitStack() as locks, ExitStack() as stack:  # The locks outlast the undoing.
        change = FileChange(stack, locks)
        yield change
        change.commit()


class FileChange:
    """Each file is made whole under a hidden name beside its place, and then renamed. `rollback` does the undoing."""

    def __init__(self, stack: ExitStack, locks: ExitStack) -> None:
        self._stack = stack
        self._locks = locks
        self._rollback: subprocess.Popen[bytes] | None = None
        self._steps: list[tuple[Path | None, Path]] = []
        self._streams: list[tuple[Path, Path]] = []
        self._new_folders: dict[Path, Path] = {}
        self._entered: set[Path] = set()

    def write(self, path: Path, content: Content, *, through_link: bool = True) -> None:
        if isinstance(content, Path):
            content.open("rb").close()  # A source that can't be read is not the target's fault.
        with self.staging(path, through_link=through_link) as staged:
            if isinstance(content, Path):
                shutil.copyfile(content, staged)
            else:
                staged.write_bytes(content.encode() if isinstance(content, str) else content)

    @contextmanager
    def staging(self, path: Path, *, through_link: bool = True) -> Iterator[Path]:
        """Yield the file to write in place of `path`."""
        with naming_write_errors(path):
            if is_stream(path):
                staged = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="repotool-")), "content")
                yield staged
                self._streams.append((staged, path))
                return
            target = Path(os.path.realpath(path)) if through_link else _entry(path)
            if target.is_dir():
                raise RepotoolError(f"{path} is a folder, where a file must go.", "Move it away, or name another file.")
            if through_link and target.is_symlink():
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            replaces = target.is_file() and not target.is_symlink()
            staged = self._place_for(target)
            staged.touch(0o600 if replaces else 0o666)
            yield staged
            with staged.open("rb") as file:
                os.fsync(file.fileno())  # Or a power cut could leave the new name with no content.
            if replaces:
                _copy_access(target, staged)

    def add_folder(self, folder: Path) -> None:
        """Have this new folder appear whole, with all that is then written under it."""
        if (target := _entry(folder)) not in self._new_folders:
            with naming_write_errors(folder):
                staged = self._place_for(target)
                staged.mkdir()
            self._new_folders[target] = staged

    def remove(self, path: Path) -> None:
        """A link stays, and what it leads to is emptied."""
        if path.is_symlink():
            self.write(path, b"")
        else:
            self._steps.append((None, _entry(path)))

    def commit(self) -> None:
        if self._steps[1:]:  # A lone rename needs no undoing.
            self._tell_rollback(renames=[self._prepare_undo(*step) for step in self._steps])
        for staged, target in self._steps:
            with naming_write_errors(target):
                if staged:
                    staged.replace(target)
                else:
                    target.unlink()
        if self._steps[1:]:
            self._tell_rollback(renames=[])
        for staged, path in self._streams:
            _send(staged, path)

    def _place_for(self, target: Path) -> Path:
        for folder, staged in self._new_folders.items():
            if folder in target.parents:
                inner = staged / target.relative_to(folder)
                inner.parent.mkdir(parents=True, exist_ok=True)
                return inner
        staged = self._scratch_beside(target)
        self._steps.append((staged, target))
        return staged

    def _prepare_undo(self, staged: Path | None, target: Path) -> rollback.Rename:
        backup = None
        if staged and staged.is_dir() and target.exists():
            raise RepotoolError(f"{target} was made by another program meanwhile.", "Run the command again.")
        if os.path.lexists(target):
            with naming_write_errors(target):
                backup = self._scratch_beside(target)
                try:
                    os.link(target, backup, follow_symlinks=False)
                except OSError:  # Not every file system has hard links.
                    shutil.copy2(target, backup, follow_symlinks=False)
        return str(staged) if staged else None, str(target), str(backup) if backup else None

    def _scratch_beside(self, target: Path) -> Path:
        scratch = target.with_name(f".{os.urandom(8).hex()}{_SCRATCH_SUFFIX}")
        missing = [folder for folder in reversed(target.parents) if not folder.exists()]
        self._tell_rollback([scratch], missing)
        for folder in missing:
            folder.mkdir(exist_ok=True)
        if target.parent not in self._entered:
            self._entered.add(target.parent)
            self._sweep(target.parent)
        return scratch

    def _sweep(self, folder: Path) -> None:
        """Clear what a power cut left. Each change shares a lock on its folders, so that no live one is swept."""
        with suppress(OSError, ImportError):  # NFS and Windows lock no folders, and nothing is swept there.
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            self._locks.callback(os.close, descriptor)
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for leftover in folder.glob(f".{'[0-9a-f]' * 16}{_SCRATCH_SUFFIX}"):
                    rollback.discard(str(leftover))
            fcntl.flock(descriptor, fcntl.LOCK_SH)

    def _tell_rollback(
        self, scratch: Iterable[Path] = (), folders: Iterable[Path] = (), renames: Sequence[rollback.Rename] = ()
    ) -> None:
        if self._rollback is None:
            # In a session of its own, a signal to this process group misses it.
            command = [sys.executable, "-I", "-S", rollback.__file__]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
            self._rollback = self._stack.enter_context(process)
        assert self._rollback.stdin
        marshal.dump((list(map(str, scratch)), list(map(str, folders)), list(renames)), self._rollback.stdin)
        self._rollback.stdin.flush()


def is_stream(path: Path) -> bool:
    """A pipe, a device, or this process's own output. It is written into, and never replaced."""
    return path.exists() and not path.is_dir() and (not path.is_file() or _own_output(path) is not None)


def has_content(path: Path) -> bool:
    """Whether replacing it would lose something."""
    return path.is_file() and not is_stream(path) and path.stat().st_size > 0


def refuse_input(path: Path | None, inputs: Iterable[Path | None], help: str) -> None:
    """What a command reads is never what it writes, even with --force."""
    if path and path.is_file() and any(each and each.exists() and path.samefile(each) for each in inputs):
        raise RepotoolError(f"{path} is an input of this command, and is never changed.", help)


@contextmanager
def naming_write_errors(path: Path) -> Iterator[None]:
    """The system's error names no file, or a hidden one."""
    try:
        yield
    except OSError as error:
        if path.name.endswith(_SCRATCH_SUFFIX):
            raise  # For `staging` to name.
        help = (
            "Make room there, and run the command again."
            if error.errno in _NO_ROOM
            else "Check the path and its permissions."
        )
        raise RepotoolError(f"{path} can't be written: {error.strerror or error}.", help) from error


def _entry(path: Path) -> Path:
    """The name itself, even if it is a link."""
    return Path(os.path.realpath(path.parent), path.name)


def _copy_access(old: Path, new: Path) -> None:
    """Only root can give a file away, and some file systems have neither owners nor modes."""
    status = old.stat()
    for owner in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError, AttributeError):  # Windows has no chown.
            os.chown(new, *owner)
    with suppress(PermissionError):
        shutil.copystat(old, new)  # With access control lists.
        os.utime(new)


def _own_output(path: Path) -> int | None:
    """/dev/stdout leads to a plain file when the shell has redirected it."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if stat.S_ISREG((status := os.fstat(descriptor)).st_mode) and os.path.samestat(status, path.stat()):
                return descriptor
    return None


def _send(staged: Path, path: Path) -> None:
    sys.stdout.flush()
    own = _own_output(path)
    with (
        naming_write_errors(path),
        os.fdopen(os.dup(own), "wb") if own else path.open("wb") as stream,
        staged.open("rb") as source,
    ):
        shutil.copyfileobj(source, stream)
