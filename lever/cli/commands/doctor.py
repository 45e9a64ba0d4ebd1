"""`lever doctor`."""

import dataclasses

import click

from lever.cli.doctor_checks import run_checks
from lever.cli.instance import Instance
from lever.cli.options import json_option, pass_instance
from lever.cli.output import format_count, print_json, print_line

_LEVEL_COLORS = {"ok": None, "warning": "yellow", "problem": "red"}


@click.command()
@json_option
@pass_instance
def command(instance: Instance, as_json: bool) -> None:
    """Find what is wrong, and say the fix.

    Looks at the config, each tool's program, the port, the state directory, the store, the disk, bubblewrap and the
    running broker. Exits 1 if there is a problem.
    """
    findings = list(run_checks(instance))
    problem_count = sum(finding.level == "problem" for finding in findings)
    if as_json:
        print_json({"ok": not problem_count, "findings": [dataclasses.asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            print_line(f"{finding.level:<8} {finding.check:<7} {finding.message}", color=_LEVEL_COLORS[finding.level])
            for line in (finding.fix or "").splitlines():
                print_line(f"{'':<16} {line}")
        print_line()
        print_line(f"Found {format_count(problem_count, 'problem')}." if problem_count else "Found no problem.")
    if problem_count:
        raise click.exceptions.Exit(1)
