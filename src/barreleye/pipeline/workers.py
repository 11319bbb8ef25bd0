"""Running chunks on local processes or on a Dask cluster, through `concurrent.futures`."""

import logging
import pickle
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    wait,
)
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from joblib.externals.loky import ProcessPoolExecutor

from barreleye.errors import BarreleyeError, summarize_error
from barreleye.files import write_file
from barreleye.pipeline.chunks import Chunk, Job, detect_chunk
from barreleye.progress import log
from barreleye.threads import get_cpu_count

# Creates a context manager that yields an executor and the number of chunks it runs concurrently.
WorkerPoolFactory = Callable[[], AbstractContextManager[tuple[Executor, int]]]

_MAX_WORKER_DEATHS = 3  # consecutive worker deaths without a completed chunk
_IDLE_TIMEOUT_SECONDS = 60  # idle workers exit, so that none outlives a killed job
_POLL_SECONDS = 0.2
_CONNECT_TIMEOUT_SECONDS = 10


@contextmanager
def start_local_workers(worker_count: int) -> Iterator[tuple[Executor, int]]:
    """Start `worker_count` local processes, and yield their executor and its concurrency.

    Uses loky, whose processes, unlike those of `multiprocessing`, do not rerun the main script.
    """
    executor = ProcessPoolExecutor(
        worker_count,
        timeout=_IDLE_TIMEOUT_SECONDS,
        # Workers ignore SIGINT; the parent process handles Ctrl-C.
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),
        env={"LOKY_MAX_CPU_COUNT": str(max(1, get_cpu_count() // worker_count))},
    )
    try:
        yield executor, worker_count
    finally:
        executor.shutdown(kill_workers=True)


class _DaskExecutor(Executor):
    """Submits each task as bytes that are unpickled inside the task itself.

    The scheduler therefore never imports barreleye, and an `ImportError` on a worker fails the
    task. If Dask unpickled the task, that error would disconnect the worker and hang the job.
    """

    def __init__(self, client: Any) -> None:
        self._client, self._executor = client, client.get_executor(pure=False)

    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        from distributed.protocol.pickle import dumps

        if self._client.status != "running":  # a reconnecting client would queue the task
            raise CancelledError
        task = dumps(partial(function, *args, **kwargs))
        return self._executor.submit(lambda payload: pickle.loads(payload)(), task)


@contextmanager
def connect_cluster_workers(address: str) -> Iterator[tuple[Executor, int]]:
    """Connect to the Dask scheduler at `address`, and yield an executor and its concurrency.

    Cluster failures inside the `with` block are raised as `BarreleyeError`.
    """
    from distributed import Client, KilledWorker
    from distributed.comm import CommClosedError

    scheduler = f"Dask scheduler {address}"
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BarreleyeError(f"Cannot connect to {scheduler}: {summarize_error(error)}") from None
    try:
        if not (thread_count := sum(client.nthreads().values())):
            log.warning("%s has no workers yet; waiting for one.", scheduler)
        yield _DaskExecutor(client), max(thread_count, get_cpu_count())
    except CancelledError, CommClosedError:
        message = f"Lost the connection to {scheduler}; run the same command again to resume"
        raise BarreleyeError(message) from None
    except ImportError as error:
        message = f"A worker of {scheduler} cannot import barreleye or the model"
        raise BarreleyeError(f"{message}: {summarize_error(error)}") from None
    except KilledWorker:
        message = f"Workers of {scheduler} died repeatedly on one task; see the worker logs"
        raise BarreleyeError(message) from None
    finally:
        # Closing a client that is reconnecting makes Dask log the canceled attempt's traceback.
        client_logger = logging.getLogger("distributed.client")
        was_disabled, client_logger.disabled = client_logger.disabled, True
        try:
            client.close()
        finally:
            client_logger.disabled = was_disabled


class ChunkRunner:
    """Submits chunks to workers from a background thread, and writes their result files.

    `chunks` yields (chunk, result path) pairs. A chunk whose result file exists is skipped.
    """

    def __init__(
        self, job: Job, chunks: Iterable[tuple[Chunk, Path]], workers: WorkerPoolFactory
    ) -> None:
        self._job, self._workers = job, workers
        self._chunks = ((chunk, path) for chunk, path in chunks if not path.exists())
        self._closed, self._progress = threading.Event(), threading.Event()
        self._errors: SimpleQueue[BaseException] = SimpleQueue()
        self._thread = threading.Thread(target=self._run_with_retries, daemon=True)
        self._thread.start()

    def wait_for_result(self, path: Path, stop: threading.Event) -> bool:
        """Block until the result file `path` exists. Return False if `stop` is set first."""
        while not path.exists():
            if not self._errors.empty():
                raise self._errors.get()
            if stop.is_set():
                return False
            self._progress.wait(_POLL_SECONDS)
            self._progress.clear()
        return True

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run_with_retries(self) -> None:
        """Process all chunks, restarting the worker pool when a worker dies."""
        unfinished: dict[Path, Chunk] = {}
        self._death_count = 0
        while True:
            try:
                with self._workers() as (executor, worker_count):
                    return self._process_chunks(executor, 2 * worker_count, unfinished)
            except BrokenExecutor as error:
                if (death_count := self._death_count + 1) > _MAX_WORKER_DEATHS:
                    name = next(iter(unfinished.values())).sources[0].name
                    message = f"workers died {death_count} times in a row: {summarize_error(error)}"
                    return self._errors.put(BarreleyeError(f"{name}: {message}"))
                self._death_count = death_count
                log.warning("A worker died; retrying its chunk.")
            except BaseException as error:
                return self._errors.put(error)

    def _process_chunks(
        self, executor: Executor, max_pending: int, unfinished: dict[Path, Chunk]
    ) -> None:
        """Keep up to `max_pending` chunks submitted, and write each result as it completes."""
        running: dict[Future[str], Path] = {}
        while not self._closed.is_set():
            while len(unfinished) < max_pending and (pair := next(self._chunks, None)):
                chunk, path = pair
                unfinished[path] = chunk
            if not unfinished:
                return
            for path, chunk in unfinished.items():
                if path not in running.values():
                    running[executor.submit(detect_chunk, self._job, chunk)] = path
            for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                path = running.pop(future)
                write_file(path, future.result(), durable=True)
                del unfinished[path]
                self._death_count = 0
                self._progress.set()
