"""The `--verbose` flag of `lever` and `lever-agent`, accepted before or after any command name."""

import click


def _enable_verbose(_context: click.Context, _option: click.Parameter, is_verbose: bool) -> None:
    if is_verbose:
        from lever.common.log_setup import enable_verbose_logging  # imports `logging`, which is slow

        enable_verbose_logging()


def add_verbose_option(command: click.Command, help_text: str | None = None) -> None:
    """Add `--verbose` to `command` and its loaded subcommands. It is listed only where there is a `help_text`."""
    if not any(parameter.name == "verbose" for parameter in command.params):
        command.params.append(
            click.Option(
                ["--verbose"],
                is_flag=True,
                expose_value=False,
                callback=_enable_verbose,
                help=help_text,
                hidden=help_text is None,
            )
        )
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            add_verbose_option(subcommand)
