"""From `--baseline` to something to measure against: a folder, a store's URL, a git revision or a running server."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from analyzer.checks.selection import Selection, select_models
from analyzer.targets.choice import TargetChoice
from perf.endpoint import Tls, parse_endpoint
from repotool.cloud import is_url, local_repository
from repotool.errors import MissingDependencyError, RepotoolError

_SERVER_SCHEMES = ("http://", "https://", "grpc://", "grpcs://")


@dataclass(frozen=True)
class Baseline:
    name: str
    target: TargetChoice
    selection: Selection | None  # None where the revision had no such repository yet.


@contextmanager
def open_baseline(text: str, selection: Selection, target: TargetChoice, scratch: Path) -> Iterator[Baseline]:
    if text.startswith(_SERVER_SCHEMES) != (target.endpoint is not None):
        raise RepotoolError(
            f"The baseline, {text}, and the target would not run alike: one is a running server, and one is not.",
            "Give a URL such as http://HOST:PORT for both or for neither, or add --skip regression.",
        )
    if target.endpoint:
        # The target's headers are left behind, since they may hold a credential for that server alone.
        endpoint = parse_endpoint(text, None, [], Tls())
        if endpoint.protocol is not target.protocol:
            raise RepotoolError(
                f"The baseline, {text}, has another protocol than the target.", "Use the same for both."
            )
        yield Baseline(text, replace(target, endpoint=endpoint, metrics_url=None), selection)
    elif is_url(text) or Path(text).is_dir():
        with local_repository(text) as path:
            yield Baseline(text, target, select_models(path, []))
    else:
        commit, folder = _check_out(text, selection.root, scratch)
        yield Baseline(f"{text} ({commit[:10]})", target, select_models(folder, []) if folder.is_dir() else None)


def _check_out(revision: str, root: Path, scratch: Path) -> tuple[str, Path]:
    """The repository's folder as of a revision. An index of our own leaves the user's checkout as it is."""
    try:
        commit = _git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    except subprocess.CalledProcessError as error:
        why = os.fsdecode(error.stderr).strip().partition("\n")[0] or "git knows no such revision"
        raise RepotoolError(
            f"The baseline {revision!r} is neither a folder nor a git revision of {root} ({why}).",
            "A CI checkout often lacks other branches: fetch it first, as with `git fetch origin main`.",
        ) from error
    top, prefix = Path(_git(root, "rev-parse", "--show-toplevel")), _git(root, "rev-parse", "--show-prefix")
    index, tree = scratch / "index", scratch / "tree"
    tree.mkdir(parents=True)
    try:
        _git(top, "read-tree", commit, index=index)
        files = _git(top, "--literal-pathspecs", "ls-files", "-z", "--", prefix or ".", index=index)
        # Unlike `git archive`, this ignores export-ignore; like a checkout, it runs filters such as Git LFS.
        _git(top, "checkout-index", "-z", "--stdin", f"--prefix={tree}/", index=index, given=files)
    except subprocess.CalledProcessError as error:
        raise RepotoolError(f"git could not check out {revision!r}: {os.fsdecode(error.stderr).strip()}") from error
    return commit, tree / prefix


def _git(folder: Path, *arguments: str, index: Path | None = None, given: str = "") -> str:
    environment = dict(os.environ) | ({"GIT_INDEX_FILE": str(index)} if index else {})
    try:
        result = subprocess.run(
            ["git", *arguments], cwd=folder, env=environment, input=os.fsencode(given), capture_output=True, check=True
        )
    except FileNotFoundError as error:
        cause = "The baseline is no folder, and git, which reads revisions, is not on PATH."
        raise MissingDependencyError(cause, "Install git, or give a folder.") from error
    return os.fsdecode(result.stdout).removesuffix("\n")
