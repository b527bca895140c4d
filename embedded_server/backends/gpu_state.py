"""What all the models in a process share about CUDA."""

import logging
import threading

from repotool.runtimes.cuda import lasting_fault

_log = logging.getLogger(__name__)

# vLLM can be given its GPUs only through the process's environment, so nothing else may look there while it starts.
CHOOSING_GPUS = threading.RLock()
CUDA_IS_BROKEN = threading.Event()


def note_failure() -> None:
    """Call it on the thread of a GPU instance whose batch has failed."""
    if not CUDA_IS_BROKEN.is_set() and (fault := lasting_fault()):
        CUDA_IS_BROKEN.set()
        _log.error("After %s no model can use this GPU, so the server is not live. It must be restarted.", fault)
