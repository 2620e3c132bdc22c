"""`affseg measure`."""

from argparse import Namespace

from affseg.cli.console import Console
from affseg.cli.options import reading
from affseg.pipelines.measure import counts_path, measure_all
from affseg.progress import Monitor


def run(options: Namespace) -> None:
    out = options.out.expanduser()
    with Console() as console:
        measured = measure_all(
            options.labels,
            options.raw,
            out,
            classes=options.classes,
            overwrite=options.overwrite,
            options=reading(options),
            monitor=Monitor(console),
        )
    print(f"Wrote {len(measured.objects)} objects to {out}")
    if len(measured.counts) > 1:
        print(f"Wrote their number in each of {len(measured.counts)} pictures to {counts_path(out)}")
