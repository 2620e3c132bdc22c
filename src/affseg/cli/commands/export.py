"""`affseg export`."""

from argparse import Namespace

from affseg.cli.console import Console
from affseg.progress import Watcher


def run(options: Namespace) -> None:
    from affseg.workbench.applying import own_model
    from affseg.workbench.exporting import export_model, settle_format

    origin, out = options.model.expanduser(), options.out.expanduser()
    with Console() as console:
        kind = settle_format(out, options.format, origin, overwrite=options.overwrite)
        export_model(own_model(origin, {}), out, kind, Watcher(console))
        console.result(f"Wrote {out}")
