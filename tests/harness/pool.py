"""Worker processes that run a module-level function on ranks 0..n-1."""

import contextlib
import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import tempfile
import time
import traceback

import pytest
import torch

from harness.world import TIMEOUTS, PeerFailed, World

# The server never touches CUDA, so its children can.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "pytest", "flagline"])

_PLAIN = (bool, int, float, str, torch.dtype, BaseException)
_FAULTS_SHOWN = 25


def _explain(error):
    """The traceback, and the tests' plain local variables: pytest rewrites no assert in a rank."""
    if isinstance(error, PeerFailed):
        return "stopped, because another rank failed"
    lines = traceback.format_exception(error)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals["__name__"].startswith(("test_", "harness.cases", "harness.coll")):
            plain = {k: v for k, v in frame.f_locals.items() if isinstance(v, _PLAIN)}
            lines.append(f"  in {frame.f_code.co_name}: {str(plain)[:1500]}\n")
    return "".join(lines)


def _run_job(pipe, job):
    """Answer twice: with (result, problem), and then, once released, with any problem on leaving.

    A rank keeps its communicators open until the pool releases it, so that one which returns early
    looks absent to its peers, and not closed.
    """
    world, result, problems = None, None, []
    try:
        function, args, backend, place = pickle.loads(job)
        world = World(*place)
        world.meet()
        if backend:
            world.init_process_group(backend)
            world.meet()
        result = pickle.dumps(function(world, *args))
    except BaseException as error:
        problems.append(_explain(error))
    if world and world.faults:
        problems[:0] = [f"{len(world.faults)} wrong results", *world.faults[:_FAULTS_SHOWN]]
    pipe.send((result, "\n".join(problems)))
    pipe.recv()
    try:
        if world:
            world.leave()
    except BaseException as error:
        pipe.send((None, _explain(error)))
    else:
        pipe.send((None, ""))


def _serve(pipe, environ):
    os.environ.clear()
    os.environ.update(environ)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    torch.set_num_threads(1)
    gc.freeze()  # or each collection walks, and so copies, all of the server's heap
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            _run_job(pipe, pipe.recv())
            gc.collect()  # or a test's groups and graphs could be destroyed inside the next


class Pool:
    """Workers start on first use. After `broken` turns true, the pool is only good for closing."""

    def __init__(self, device, environ=None):
        self.device = device
        self.broken = False
        self._environ = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **(environ or {})}
        self._grace = TIMEOUTS[device] + 5
        self._processes, self._pipes = [], []
        self._lost = set()
        # It outlives the workers: a FileStore's destructor hangs if its folder goes meanwhile.
        self._folder = tempfile.TemporaryDirectory(prefix="ranks-")
        self._jobs = 0

    def run(self, function, size, *args, backend="gloo", lost=(), limit=90):
        """Call `function(world, *args)` on each rank, and return the results in rank order.

        `backend` names the default process group; None makes none. The ranks in `lost` are meant
        to die or stop, and give None. `limit` bounds the whole job, in seconds.
        """
        __tracebackhide__ = True
        while len(self._processes) < size:
            self._start_worker()
        self._lost.update(lost)
        self.broken = True  # stays so if this call is interrupted
        self._jobs += 1
        store_path = os.path.join(self._folder.name, f"store-{self._jobs}")
        for rank in range(size):
            place = (rank, size, self.device, store_path)
            self._pipes[rank].send(pickle.dumps((function, args, backend, place)))
        results, problems, sound = self._collect(set(range(size)) - self._lost, limit)
        self.broken = not sound or bool(lost)
        if problems:
            report = (f"--- rank {rank} of {size}: {text}" for rank, text in problems)
            pytest.fail("\n".join(report), pytrace=False)
        return [pickle.loads(results[rank]) if rank in results else None for rank in range(size)]

    def _start_worker(self):
        ours, theirs = _CONTEXT.Pipe()
        process = _CONTEXT.Process(target=_serve, args=(theirs, self._environ), daemon=True)
        process.start()
        theirs.close()
        self._processes.append(process)
        self._pipes.append(ours)

    def _collect(self, ranks, limit):
        results, problems, sound = {}, [], True
        pending = {self._pipes[rank]: rank for rank in ranks}
        held = []
        deadline = time.monotonic() + limit
        while pending:
            ready = multiprocessing.connection.wait(pending, max(0, deadline - time.monotonic()))
            if not ready:
                problems += [(rank, self._give_up_on(rank)) for rank in pending.values()]
                return results, problems, False
            for pipe in ready:
                rank = pending[pipe]
                try:
                    result, problem = pipe.recv()
                except (EOFError, ConnectionError):
                    self._processes[rank].join(1)
                    problem, sound = f"died with exit code {self._processes[rank].exitcode}", False
                    del pending[pipe]
                else:
                    if rank in results:
                        sound = sound and not problem
                        del pending[pipe]
                    else:
                        results[rank] = result
                        held.append(pipe)
                if problem:
                    problems.append((rank, problem))
            # A failed rank leaves at once, which ends its peers' waits without a timeout.
            if held and (problems or len(results) == len(ranks)):
                deadline = time.monotonic() + self._grace
                while held:
                    with contextlib.suppress(ConnectionError):
                        held.pop().send(None)
        return results, problems, sound

    def _give_up_on(self, rank):
        if self._processes[rank].is_alive():
            os.kill(self._processes[rank].pid, signal.SIGUSR1)
            time.sleep(0.1)
        return "gave no answer in time; its stack is in the captured stderr"

    def close(self):
        """Let the workers exit. One is killed only after any kernel of its own has timed out."""
        for pipe in self._pipes:
            pipe.close()
        deadline = time.monotonic() + self._grace
        for rank, process in enumerate(self._processes):
            if rank not in self._lost:
                process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join(10)
        self._processes, self._pipes = [], []
        self._folder.cleanup()
