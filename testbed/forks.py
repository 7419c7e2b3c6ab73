"""Child processes that are forked from one which has done their imports, and so start at once."""

import multiprocessing
import os
import runpy
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import forkserver
from unittest.mock import patch

_CONTEXT = multiprocessing.get_context("forkserver")


def forking_from(preload):
    """While entered, "forkserver" processes start from a server that has imported `preload`."""
    connect = _fork_server(preload).connect_to_new_process
    return patch.object(forkserver, "connect_to_new_process", connect)


@cache
def _fork_server(preload):
    """`multiprocessing` itself keeps only one."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload([preload])
    return server


def call(preload, function, *args):
    """The result of the module-level `function(*args)` in a child. Errors carry their traceback."""
    with forking_from(preload), ProcessPoolExecutor(1, _CONTEXT) as child:
        error, result = child.submit(_attempt, function, args).result()
    if error:
        raise RuntimeError(error)
    return result


def _attempt(function, args):
    """Not every exception can be pickled."""
    try:
        return None, function(*args)
    except Exception:
        return traceback.format_exc(), None


def take_over(log_path, environment):
    """In the child, which has the fork server's output and variables."""
    with open(log_path, "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.clear()
    os.environ.update(environment)
    sys.dont_write_bytecode = False


class ForkedCommand:
    """Stands in for the `Popen` of `python -m MODULE ...` in a session of its own."""

    def __init__(self, command, environment, log_path, preload):
        _, _, *arguments = command
        self._process = _CONTEXT.Process(target=_run, args=(arguments, environment, log_path))
        with forking_from(preload):
            self._process.start()
        self.pid, self.terminate = self._process.pid, self._process.terminate

    def poll(self):
        return self._process.exitcode


def _run(arguments, environment, log_path):
    os.setsid()
    take_over(log_path, environment)
    multiprocessing.set_start_method("fork", force=True)
    sys.argv[:] = arguments
    runpy.run_module(arguments[0], run_name="__main__")
