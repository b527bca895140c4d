"""A result as one HTML file that works offline."""

import jinja2

from analyzer.reports import charts, content, sweep
from analyzer.result import Result
from perf.figures import figure


def render_html(result: Result) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("analyzer.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(charts=charts, content=content, sweep=sweep, figure=figure)
    return environment.get_template("report.html.jinja").render(results=[result, *result.variants])
