"""Several runs on one page that opens offline."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from can_flower.metrics import Spread, spread
from can_flower.storage import write_atomically
from server_app.runs import charts

Runs = Mapping[str, list[dict[str, Any]]]
"""By label, the results of one run or of several seeds."""

TEMPLATE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>can-flower: {{ title }}</title>
<style>
  body { font: 15px/1.45 system-ui, sans-serif; color: #1c2530; max-width: 1040px; margin: 24px auto; padding: 0 16px }
  img { max-width: 100% } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
  th, td { padding: 3px 9px; text-align: right; border-bottom: 1px solid #dde2e8 } th:first-child { text-align: left }
</style>
<h1>{{ title }}</h1>
{% for heading, pictures, rows in sections %}
{% if heading %}<h2>{{ heading }}</h2>{% endif %}
{% for name, picture in pictures.items() %}<img alt="{{ name }}" src="{{ picture }}">{% endfor %}
<table>
  <tr><th>Run<th>Final accuracy<th>Average accuracy<th>Forgetting<th>Seconds<th>Traffic, MB<th>Runs
  {% for label, (colour, _, sign), cells in rows %}
  <tr><th><span style="color: {{ colour }}">{{ sign }}</span> <bdi>{{ label }}</bdi>
    {% for cell in cells %}<td>{{ cell or "n/a" }}{% endfor %}
  {% endfor %}
</table>
{% endfor %}
</html>
"""


def write_comparison(path: Path, title: str, sections: Mapping[str, Runs]) -> None:
    template = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True).from_string(TEMPLATE)
    shown = [(heading, _pictures(runs), _rows(runs)) for heading, runs in sections.items() if runs]
    write_atomically(path, template.render(title=title, sections=shown).encode(errors="replace"), durable=False)


def _pictures(runs: Runs) -> dict[str, str]:
    curves = {
        "Accuracy on all so far (%)": [[run["overall_accuracy"] for run in each] for each in runs.values()],
        "Accuracy on the first task (%)": [
            [[row[0] for row in run["accuracy"]] for run in each] for each in runs.values()
        ],
    }
    return {name: charts.comparison_chart(name, groups) for name, groups in curves.items()}


def _rows(runs: Runs) -> list[tuple[str, tuple[str, str, str], list[Spread | int | None]]]:
    rows = []
    for index, (label, each) in enumerate(runs.items()):
        figures = [[run[key] for run in each] for key in ("final_accuracy", "average_accuracy", "forgetting")]
        figures += [[run["seconds"]["total"] for run in each], [sum(run["bytes"].values()) / 1e6 for run in each]]
        rows.append((label, charts.style_of(index), [*map(spread, figures), len(each)]))
    return rows
