"""Runs a server until standard input closes, so that it can't outlive an analysis that is killed outright."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

_GRACE_S = 5.0


def _end_when_input_closes(server: subprocess.Popen[bytes]) -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    server.terminate()  # Gently first, since Triton's Python backend must remove its shared memory.
    with suppress(subprocess.TimeoutExpired):
        server.wait(_GRACE_S)
    os.killpg(0, signal.SIGKILL)  # We lead the process group, so this is the server, its children and us.


if __name__ == "__main__":
    with suppress(PermissionError):  # Already the leader of its own session.
        os.setpgid(0, 0)
    process = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    threading.Thread(target=_end_when_input_closes, args=[process], daemon=True).start()
    status = process.wait()
    sys.exit(status if status >= 0 else 128 - status)
