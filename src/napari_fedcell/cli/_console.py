"""Progress on the terminal, shared by the commands."""

from collections.abc import Iterator
from contextlib import contextmanager

from napari_fedcell.utils.progress import Progress, ProgressCallback
from napari_fedcell.utils.text import format_duration


@contextmanager
def show_progress_bar() -> Iterator[ProgressCallback]:
    """Yield a callback that draws a bar with the time left on standard error."""
    from rich import progress
    from rich.console import Console
    from rich.text import Text

    class RemainingTimeColumn(progress.TimeRemainingColumn):
        def render(self, task: progress.Task) -> Text:
            if seconds := task.fields.get("remaining_seconds"):
                return Text(f"about {format_duration(seconds)} left", style="progress.remaining")
            return super().render(task)

    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        RemainingTimeColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Starting", total=None)

        def update_bar(event: Progress) -> None:
            bar.update(
                task,
                completed=event.done,
                total=event.total or None,
                description=event.message,
                remaining_seconds=event.remaining_seconds,
            )

        yield update_bar
