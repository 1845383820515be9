"""The terminal front end of a federation client."""

import signal
import sys
import time
from pathlib import Path

import typer

from napari_fedcell.federation.client.consent_file import save_consent_form
from napari_fedcell.federation.client.options import ClientResult, ClientStatus, JoiningReport
from napari_fedcell.utils.text import format_duration

STATUS_INTERVAL_SECONDS = 15


class TerminalFrontend:
    """A `ClientFrontend` that writes plain lines, since a lab's output often goes to a log for weeks."""

    def __init__(self, yes: bool, consent_path: Path | None = None) -> None:
        self._consent_path = consent_path
        self._is_preapproved = yes
        self._last_status = ClientStatus(text="")
        self._last_print_time = 0.0

    def request_consent(self, consent_text: str) -> bool:
        typer.echo(f"{consent_text}\n")
        if self._consent_path:
            save_consent_form(self._consent_path, consent_text)
            typer.echo(f"Wrote {self._consent_path}")
            self._consent_path = None  # the sheet of a changed plan must not replace it
        if self._is_preapproved:
            self._is_preapproved = False  # --yes covers this plan only, not one that replaces it
            return True
        typer.echo("Take part? [y/N] ", nl=False)
        handlers = {
            signal_number: signal.signal(signal_number, signal.SIG_DFL)
            for signal_number in (signal.SIGINT, signal.SIGTERM)
        }
        answer = sys.stdin.readline()
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)
        if not answer:
            typer.echo("\nThere is no terminal to answer on. A script agrees with --yes.")
        return answer.strip().lower() in ("y", "yes")

    def show_status(self, status: ClientStatus) -> None:
        scores = status.score_by_round
        if self._last_status.text and scores and scores != self._last_status.score_by_round:
            time_left = f", about {format_duration(status.seconds_left)} left" if status.seconds_left else ""
            score_text = f"{status.score_title} here: {scores[max(scores)]:.3f}"
            typer.echo(f"{max(scores)} of {status.rounds} rounds done{time_left}. {score_text}")
        if status.warning and status.warning != self._last_status.warning:
            typer.echo(status.warning, err=True)
        if status.privacy_budget != self._last_status.privacy_budget and status.privacy_budget:
            typer.echo(status.privacy_budget)
        has_new_text = status.text != self._last_status.text
        is_interval_over = time.monotonic() > self._last_print_time + STATUS_INTERVAL_SECONDS
        if has_new_text or (status.total and is_interval_over):
            percentage = "" if has_new_text else f" ({status.done / status.total:.0%})"
            typer.echo(status.text + percentage, err=True)
            self._last_print_time = time.monotonic()
        self._last_status = status


def _print_report(report: JoiningReport) -> None:
    rows = [report.header, *report.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    sentences = [report.caption, *report.verdicts, *report.notes, f"Overlays: {report.path}"]
    typer.echo("\n".join(["", *lines, "", *sentences]))


def print_result(result: ClientResult) -> None:
    typer.echo(result.text)
    if report := result.report:
        _print_report(report)
    if not result.is_for_cells:
        typer.echo(f'To apply it: fedcell predict FILE --model "{result.model}" --out DIR')
    elif result.model and not result.is_worse:
        typer.echo(f'To make it the default: fedcell models use "{result.model}"')
