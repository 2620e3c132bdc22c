"""The entry point: runs a command, and turns its failures into a paragraph and an exit status."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from affseg.cli.parser import build_parser
from affseg.errors import InputError, UserError, explain, is_out_of_memory


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    # A console that cannot show a µ or a file's name gets an escape for it, and not an error.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        importlib.import_module(f"affseg.cli.commands.{options.command}").run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if not (isinstance(error, UserError | OSError) or is_out_of_memory(error)):
            raise
        print("affseg:", *explain(error).splitlines(), file=sys.stderr)
        return 2 if isinstance(error, InputError | OSError) else 1
    except KeyboardInterrupt:
        print("affseg: Interrupted.", file=sys.stderr)
        return 130
    return 0
