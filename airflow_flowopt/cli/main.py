"""The `flowopt` program."""

from argparse import ArgumentParser
from collections.abc import Sequence

from airflow_flowopt import __version__
from airflow_flowopt.cli.commands import COMMANDS, SUMMARY


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="flowopt", description=SUMMARY)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in COMMANDS:
        own = commands.add_parser(command.name, help=command.help, description=command.help)
        own.set_defaults(command=command)
        for name, settings in command.options:
            own.add_argument(name, **settings)
    arguments = parser.parse_args(argv)
    arguments.command(arguments)
