"""Running jobs that may block on the network for minutes, without holding up Ctrl-C or a failure."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from threading import Event, Thread
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(job: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """Raises at the first failure. ThreadPoolExecutor would wait for every running job, even at exit."""
    futures: list[Future[Result]] = [Future() for _ in items]
    pending, abandoned = list(zip(items, futures, strict=True))[::-1], Event()

    def work() -> None:
        while not abandoned.is_set():
            try:
                item, future = pending.pop()
            except IndexError:
                return
            try:
                future.set_result(job(item))
            except BaseException as error:
                future.set_exception(error)

    try:
        for _ in range(min(threads, len(items))):
            Thread(target=work, daemon=True).start()
        for future in as_completed(futures):
            future.result()
    finally:
        abandoned.set()
    return [future.result() for future in futures]
