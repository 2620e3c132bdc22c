"""`affseg export`."""

from argparse import Namespace

from affseg.cli.console import Console
from affseg.progress import Monitor


def run(options: Namespace) -> None:
    from affseg.pipelines.export import export_model, settle_format
    from affseg.pipelines.segment import own_model

    origin, out = options.model.expanduser(), options.out.expanduser()
    with Console() as console:
        kind = settle_format(out, options.format, origin, overwrite=options.overwrite)
        export_model(own_model(origin, {}), out, kind, Monitor(console))
        console.result(f"Wrote {out}")
