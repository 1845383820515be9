"""A server's status as lines for the terminal."""

from napari_fedcell.federation.privacy.audit_log import ChainVerification
from napari_fedcell.federation.server.status import ServerStatus
from napari_fedcell.utils.text import format_count, format_duration


def format_client_lines(status: ServerStatus) -> list[str]:
    width = max((len(lab.name) for lab in status.labs), default=0)
    return [
        f"{lab.name:<{width}}  {lab.state:<17}  {format_count(lab.rounds, 'round')}"
        + _format_score(status, lab.score)
        for lab in status.labs
    ] or ["No lab has been invited. Use: fedcell invite STATE_DIR LAB_NAME"]


def format_status_lines(status: ServerStatus, max_count: int = 10) -> list[str]:
    time_left = f", about {status.time_left} left" if status.time_left else ""
    round_number = status.rounds[-1].number
    last_round = status.plan.compute_cycle_end(round_number)
    lines = [status.activity, f"{round_number} of {last_round} rounds done{time_left}."]
    lines += ["", "Labs", *(f"  {line}" for line in format_client_lines(status)), "", "Latest rounds"]
    for record in status.rounds[-max_count:]:
        labs = format_count(len(record.labs), "lab")
        source = f"{labs}, {format_duration(record.seconds)}" if record.number else "starting model"
        suffix = "" if record.number in status.kept_models else "  (model no longer kept)"
        score = _format_score(status, record.compute_mean_score(status.plan))
        lines.append(f"  {record.number:>4}  {source:<20}{score}{suffix}")
    if best := status.best_round:
        lines.append(f"Round {best} scored best, and is the one that 'fedcell pull' gets.")
    if status.left_out:
        lines += ["", "Updates left out"]
        lines += [f"  round {number}, {lab}: {reason}" for number, lab, reason in status.left_out[:max_count]]
    return lines


def format_audit_line(verification: ChainVerification) -> str:
    if verification.broken_line:
        return f"Audit log: broken at line {verification.broken_line}."
    text = (
        f"Audit log: {format_count(verification.line_count - verification.unchained_count, 'line')} verified"
    )
    if verification.unchained_count:
        return f"{text}, and no hash covers the last {verification.unchained_count:,}."
    return f"{text}. The latest hash starts with {verification.last_hash[:32]}."


def _format_score(status: ServerStatus, value: float | None) -> str:
    return "" if value is None else f"  {status.plan.task_spec.score_title} {value:.3f}"
