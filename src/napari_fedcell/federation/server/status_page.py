"""The operator's live page. It is rendered on the server, where every name is escaped."""

import secrets
from dataclasses import dataclass

import jinja2
from starlette.responses import HTMLResponse

from napari_fedcell.federation.server.status import ServerStatus
from napari_fedcell.utils.text import format_count, format_duration

CHART_WIDTH_PIXELS = 440
CHART_HEIGHT_PIXELS = 180
MAX_TABLE_ROWS = 50

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
)


@dataclass(frozen=True)
class Chart:
    title: str
    max_value: float
    last_round: int
    lines: dict[str, list[tuple[float, float]]]


def _create_chart(
    title: str, by_round: dict[int, dict[str, float | None]], max_value: float | None = None
) -> Chart:
    points = [
        (number, lab, value)
        for number, labs in by_round.items()
        for lab, value in labs.items()
        if value is not None
    ]
    max_value = max_value or max([value for *_, value in points] + [1e-6])
    last_round = max([*by_round, 1])
    lines: dict[str, list[tuple[float, float]]] = {}
    for number, lab, value in points:
        x = round(CHART_WIDTH_PIXELS * number / last_round, 1)
        y = round(CHART_HEIGHT_PIXELS * (1 - value / max_value), 1)
        lines.setdefault(lab, []).append((x, y))
    return Chart(title, max_value, last_round, lines)


def render_status_page(status: ServerStatus) -> HTMLResponse:
    metric = status.plan.task_spec.metric_names[0]
    title = status.plan.task_spec.score_title
    scores = {
        record.number: {lab: scores.get(metric) for lab, scores in record.scores.items()}
        for record in status.rounds
    }
    losses = {
        record.number: {lab: contribution.loss for lab, contribution in record.labs.items()}
        for record in status.rounds
    }
    nonce = secrets.token_hex(16)
    page = _TEMPLATES.get_template("status.html").render(
        status=status,
        charts=[
            _create_chart(f"Each lab's {title} on its held-out images", scores, 1.0),
            _create_chart("Training loss", losses),
        ],
        colours={
            lab.name: f"hsl({(210 + 137 * index) % 360} 65% 45%)" for index, lab in enumerate(status.labs)
        },
        size=(CHART_WIDTH_PIXELS, CHART_HEIGHT_PIXELS),
        max_row_count=MAX_TABLE_ROWS,
        format_count=format_count,
        format_duration=format_duration,
        nonce=nonce,
    )
    policy = f"default-src 'none'; connect-src 'self'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'"
    headers = {
        "content-security-policy": policy,
        "referrer-policy": "no-referrer",
        "cache-control": "no-store",
    }
    return HTMLResponse(page, headers=headers)
