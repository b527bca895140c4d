"""Runs a command again and again in forks of one process, and interrupts each run at another file operation.

Usage: python -m tests.support.interrupting FOLDER ARGUMENT...
It prints JSON: `old` and `new`, the folder before and after a whole run; and `runs`, each with how it was interrupted,
the folder `after` that, and the status and folder of the `next` run.
"""

import errno
import hashlib
import importlib
import itertools
import json
import os
import random
import re
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from repotool import cli

_EVENTS = {"open", "marshal.dumps"} | {
    f"os.{name}" for name in ("rename", "remove", "rmdir", "mkdir", "link", "symlink", "chmod", "chown", "truncate")
}
_MEASURED = re.compile(rb'[-+]?\d[\d.,e+-]*|"(files|batch_sizes)": \{.*?\}', re.DOTALL)


def snapshot(folder):
    """Reports hold times and the batch sizes that happened to form, so their numbers don't count."""
    files = {}
    for path in sorted(folder.rglob("*")):
        content = path.read_bytes() if path.is_file() else b""
        if path.parent.name == "reports" or path.name == "result.json":
            content = (
                b"unfinished"
                if b"inconclusive" in content.lower() and re.search(b"did not finish|cancelled|could not run", content)
                else _MEASURED.sub(b"", content)
            )
        described = content.decode() if content == b"unfinished" else hashlib.sha256(content).hexdigest()[:12]
        files[str(path.relative_to(folder))] = f"{described} {path.lstat().st_mode:o}"
    return files


def _kill_family():
    for child in psutil.Process().children(recursive=True):
        child.kill()
    os.kill(os.getpid(), signal.SIGKILL)


def _fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


_WAYS = {
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGTERM": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "full disk": _fill_disk,
    "power cut": _kill_family,
}


def _changes_files(folder, event, arguments):
    if event == "marshal.dumps":  # A word to the process that undoes changes.
        return isinstance(arguments[0], tuple)
    if isinstance(arguments[0], int) or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        return False
    return Path(os.fsdecode(arguments[0])).absolute().is_relative_to(folder)


def run(folder, arguments, way=None, number=0):
    """The exit status and the output, once every process of the run has ended."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.chdir(folder)
        os.dup2(writing, 1)
        os.dup2(writing, 2)
        count = itertools.count(1)

        def hook(event, values):
            if event in _EVENTS and _changes_files(folder, event, values) and next(count) == number:
                os.write(2, b"INTERRUPTED\n")
                _WAYS[way]()

        sys.addaudithook(hook)
        try:
            cli.main(arguments)
        except SystemExit as exited:
            sys.stdout.flush()
            folder.with_name("modules").write_text(" ".join(sys.modules))
            os._exit(exited.code or 0)
    os.close(writing)
    with os.fdopen(reading, errors="replace") as pipe:
        output = pipe.read()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), output


def main(folder, arguments):
    pristine, generator, runs, next_runs = folder.with_name("pristine"), random.Random(0), [], {}
    shutil.copytree(folder, pristine, symlinks=True)
    old = snapshot(folder)
    status, output = run(folder, arguments)
    assert status == 0, output
    new = snapshot(folder)
    for name in folder.with_name("modules").read_text().split():  # Or every fork would import them again.
        with suppress(ImportError):
            importlib.import_module(name)
    for number in itertools.count(1):
        for way in ("SIGKILL", generator.choice(["SIGTERM", "full disk", "power cut"])):
            shutil.rmtree(folder)
            shutil.copytree(pristine, folder, symlinks=True)
            status, output = run(folder, arguments, way, number)
            if "INTERRUPTED" not in output:
                print(json.dumps({"old": old, "new": new, "runs": runs}))
                return
            after = snapshot(folder)
            if (key := re.sub(r"\.\w{16}\.repotool", "", json.dumps(after))) not in next_runs:
                next_runs[key] = [*run(folder, arguments), snapshot(folder)]
            runs.append(
                {
                    "way": way,
                    "number": number,
                    "status": status,
                    "output": output,
                    "after": after,
                    "next": next_runs[key],
                }
            )


def _skip_measuring():
    """An analysis takes half a minute, and writes none of the user's files until it has a result."""
    from analyzer.analysis import Analysis
    from analyzer.commands import analyze
    from analyzer.result import load_result

    result = load_result(Path(os.environ["STORED_RESULT"]))
    analyze.run_analysis = lambda experiment, observer: Analysis(experiment, result)


if __name__ == "__main__":
    if sys.argv[2] == "analyze":
        _skip_measuring()
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
