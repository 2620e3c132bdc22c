"""`affseg segment`."""

from argparse import Namespace

from affseg.cli.applying import request_of
from affseg.cli.console import Console
from affseg.progress import Monitor


def run(options: Namespace) -> None:
    with Console() as console:
        request_of(options).segment(Monitor(console), keep_affinities=options.keep_affinities)
