"""The `drafthead` console command."""

import argparse
import sys
from importlib import import_module

from drafthead import __version__

COMMANDS = {
    "train": "train a head against a frozen base model",
    "inspect": "show a data set as training will see it, with its loss mask and counts",
    "eval": "measure a head's acceptance and speedup",
    "bench": "time the kernels, a step, training, and transformers' decoders",
    "report": "write one report on earlier evaluations",
    "tune": "find a head's fastest tree on this hardware, for tree=auto",
    "verify": "check that a head leaves the base model's output as it is",
    "export": "write a head or a base model in another engine's format",
    "generate": "answer a prompt, printing the text as it is accepted",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="drafthead",
        epilog="Settings are key=value pairs; `drafthead train --help` lists them.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in COMMANDS.items():
        commands.add_parser(name, help=purpose)
    command = parser.parse_args(sys.argv[1:2]).command
    sys.argv[:2] = [f"drafthead {command}"]
    import_module(f"drafthead.commands.{command}").main()
