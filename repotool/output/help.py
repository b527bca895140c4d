"""`--help` with options in groups. Typer groups them only through rich, which would slow every command's start."""

from typing import Any

from typer.core import TyperCommand


class GroupedHelp(TyperCommand):
    """Lists each option under its `rich_help_panel`. Groups come in the order of their first options."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                default = "Arguments" if parameter.param_type_name == "argument" else "Options"
                groups.setdefault(getattr(parameter, "rich_help_panel", None) or default, []).append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)
