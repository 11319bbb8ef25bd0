"""CPU thread limits, and background threads for inference, reading and writing."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

_tasks: deque[tuple[Future[Any], Callable[[], Any]]] = deque()


@cache
def get_cpu_count() -> int:
    """Return the number of cores available to this process, respecting a container's CPU quota."""
    import joblib

    return joblib.cpu_count()


@cache
def limit_native_threads() -> None:
    """Limit the BLAS and OpenCV thread pools to the available cores.

    By default they start one thread per host core, which a CPU quota then throttles.
    """
    import cv2
    from threadpoolctl import ThreadpoolController

    cv2.setNumThreads(min(cv2.getNumThreads(), get_cpu_count()))
    for pool in ThreadpoolController().lib_controllers:
        pool.set_num_threads(min(pool.num_threads, get_cpu_count()))


def start_task[T](task: Callable[[], T]) -> Callable[[], T]:
    """Queue `task`, which should release the GIL, and return a function that waits for its result.

    The pool leaves one core for the calling thread, which also runs queued tasks while it waits.
    """
    future: Future[T] = Future()
    _tasks.append((future, task))
    if get_cpu_count() > 1:
        _get_thread_pool().submit(_run_next_task)

    def wait_for_result() -> T:
        while not future.done() and _run_next_task():
            pass
        return future.result()

    return wait_for_result


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(get_cpu_count() - 1)


def _run_next_task() -> bool:
    """Run the oldest queued task. Return False if the queue is empty."""
    try:
        future, task = _tasks.popleft()
    except IndexError:
        return False
    try:
        future.set_result(task())
    except BaseException as error:
        future.set_exception(error)
        # KeyboardInterrupt must also reach this thread, even if another caller queued the task.
        if not isinstance(error, Exception):
            raise
    return True


def prefetch[T](items: Iterator[T], depth: int = 1) -> Generator[T]:
    """Yield `items`, computing up to `depth` ahead on a background thread. No item may be None."""
    executor = ThreadPoolExecutor(1)
    try:
        futures = deque(executor.submit(next, items, None) for _ in range(depth))
        while (item := futures.popleft().result()) is not None:
            futures.append(executor.submit(next, items, None))
            yield item
    finally:
        executor.shutdown(cancel_futures=True)


class WriterThread:
    """Runs tasks in order on one thread. A task's error is raised by the next call or `close`."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._last_future: Future[None] | None = None

    def __call__(self, task: Callable[[], None]) -> None:
        self._wait_for_last_task()
        self._last_future = self._executor.submit(task)

    def close(self) -> None:
        with self._executor:
            self._wait_for_last_task()

    def _wait_for_last_task(self) -> None:
        last_future, self._last_future = self._last_future, None
        if last_future is not None:
            last_future.result()
