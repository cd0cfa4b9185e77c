"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

LOG_EVERY_S = 30


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int, str], None]]:
    """Yield a function that takes the amount done so far and a remark, and shows them."""
    if total == 1:
        yield lambda done, remark: None
        return
    from rich import progress as bars
    from rich.console import Console

    console, logged_at = Console(stderr=True), -float(LOG_EVERY_S)
    columns = (
        bars.TextColumn(title),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[remark]}", markup=False),
    )
    with bars.Progress(
        *columns,
        console=console,
        disable=not console.is_terminal,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task(title, total=total, remark="")

        def update(done: int, remark: str) -> None:
            nonlocal logged_at
            bar.update(task, completed=done, remark=remark)
            if not console.is_terminal and (done == total or monotonic() - logged_at > LOG_EVERY_S):
                logged_at = monotonic()
                print(f"{title} {done}/{total} {remark}".rstrip(), file=sys.stderr, flush=True)

        yield update
