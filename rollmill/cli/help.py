"""How `--help` is laid out."""

from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup

from ..pipelines.jobs import JOBS, LOOK

SECTIONS = {job.section: [name for name in JOBS if JOBS[name].section == job.section] for job in JOBS.values()}
SECTIONS[LOOK].insert(1, "view")  # It serves until it is stopped, so it is no job.


class SectionedGroup(TyperGroup):
    """Lists the commands under the headings that the table of jobs gives them."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, names in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:8}", self.commands[name].get_short_help_str(120)) for name in names])


class PlainCommand(TyperCommand):
    """Shows arguments by their names alone, without Typer's braces and Python types."""

    def _arguments(self) -> list[tuple[str, str]]:
        arguments = [parameter for parameter in self.params if isinstance(parameter, TyperArgument)]
        return [(each.metavar or str(each.name).upper(), each.help or "") for each in arguments]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*(name for name, _ in self._arguments()), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        options = [each.get_help_record(ctx) for each in self.get_params(ctx) if not isinstance(each, TyperArgument)]
        for title, rows in (("Arguments", self._arguments()), ("Options", options)):
            with formatter.section(title):
                formatter.write_dl(rows)
