"""The process in which rows are measured, so that one that runs out of RAM does not end the benchmark."""

import multiprocessing
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor

from onecard.bench.measuring import Job, measure
from onecard.bench.rows import BenchRow
from onecard.bench.tables import Metrics


def new_process() -> Executor:
    """Return an executor with one fresh process."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


class Worker:
    """Measures rows in another process, and starts a new one if that dies.

    The built-in rows share a process. Each of the user's tricks gets its own, since it may change global state.
    """

    def __init__(self, job: Job) -> None:
        self.job, self.pool = job, new_process()
        self.owner: str | None = None

    def __call__(self, method: str, row: BenchRow) -> Metrics:
        """Return what `measure` gives for the row, or a flag if the process died."""
        if (owner := row.source if isinstance(row.source, str) else None) != self.owner:
            self._restart()
            self.owner = owner
        try:
            return self.pool.submit(measure, self.job, method, row).result()
        except BrokenExecutor:
            self._restart()
            return {"flags": {"failed": f"could not {method} it: its process died, perhaps for lack of RAM"}}

    def close(self) -> None:
        """End the process."""
        self.pool.shutdown()

    def _restart(self) -> None:
        self.close()
        self.pool = new_process()
