"""Applying a model to every image of a batch. A bad one is reported at the end, and the rest go on."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from affseg.annotation.file_matching import Match
from affseg.blockwise.events import Written
from affseg.blockwise.forecast import check_disk_space, with_estimate
from affseg.blockwise.job_lock import LOCK, discard
from affseg.blockwise.runner import SerialRunner
from affseg.errors import InputError, UserError, explain
from affseg.inference.domain_shift import evenly
from affseg.inference.models import AnyModel, applicable
from affseg.inference.region import Region
from affseg.pipelines.inputs import Batch
from affseg.pipelines.segment import Product, runner_for, write_to
from affseg.progress import NO_MONITOR, Cancelled, Monitor
from affseg.store import unfinished
from affseg.store.atomic import write_part
from affseg.store.keys import key_of
from affseg.store.locking import locked
from affseg.store.saving import check_output

#: Images with no more blocks than this are shared out whole; larger ones, block by block.
_FEW_BLOCKS = 2
_MAX_TOLD = 20
#: Of a batch, so many images are compared with the training data. Each is read for that before any work begins.
_MAX_COMPARED = 48


@dataclass(frozen=True)
class Outcome:
    """By the name of each image, in their order: its output, in a file or in memory; or why there is none."""

    outputs: dict[str, Any]
    failures: dict[str, str]
    is_many: bool = True

    @property
    def written(self) -> list[Written]:
        return [output for output in self.outputs.values() if isinstance(output, Written)]

    @property
    def complaint(self) -> str:
        if not self.failures:
            return ""
        told = [f"{name}: {reason}" for name, reason in list(self.failures.items())[:_MAX_TOLD]]
        rest = [f"The others are {', '.join(list(self.failures)[_MAX_TOLD:])}."] * (len(self.failures) > _MAX_TOLD)
        start = f"{len(self.failures)} of {len(self.failures) + len(self.outputs)} images could not be done."
        return " ".join([start, *told, *rest])


def apply_to_all(
    model: AnyModel,
    batch: Batch,
    product: Product,
    monitor: Monitor,
    *,
    scheduler: str | None = None,
    keep_ledger: bool = False,
) -> Outcome:
    """Reports each output as `Written`. The same call goes on with a batch that was stopped, or that had failures.

    With `keep_ledger` it goes on with a finished one too, and an output that is in the way fails only its own image.
    """
    if scheduler and batch.out is None:
        raise InputError("The workers of a cluster write to the disk, so give a path for the output.")
    job = _Job(applicable(model), batch, product, scheduler, keep_ledger)
    if not batch.is_many:
        outcome = Outcome({"": job.make(batch.matches[0], monitor)}, {}, is_many=False)
        for written in outcome.written:
            monitor.report(written)
        return outcome
    with job.holding():
        outcome = _apply_to_many(job, monitor.without_repeats())
        if job.ledger and not (keep_ledger or (outcome.failures and outcome.outputs)):
            discard(job.ledger)
    return outcome


@dataclass(frozen=True)
class _Job:
    model: AnyModel
    batch: Batch
    product: Product
    scheduler: str | None
    keeps_ledger: bool

    @property
    def ledger(self) -> Path | None:
        """The folder that notes which outputs this batch has begun, and which it has finished."""
        batch = self.batch
        if not (batch.is_many and batch.out and (first := batch.output_of(batch.matches[0]))):
            return None
        return first.with_name(f".batch-{key_of(batch.pattern, batch.out.absolute().name)[:12]}")

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        if self.ledger is None:
            yield
            return
        with locked(
            self.ledger / LOCK, lambda holder: f"This batch is being done by {holder}. Wait for it, or stop it."
        ):
            yield
        with contextlib.suppress(OSError):
            self.ledger.rmdir()

    def region(self, match: Match, monitor: Monitor) -> Region:
        target = self.batch.open(match, monitor)
        return Region(self.model, target.image, target.box, target.mask, target.sample, monitor)

    def obstacle(self, match: Match, region: Region) -> str:
        """Why an image of a batch that keeps its ledger is left out; empty if it is not."""
        out = self.batch.output_of(match)
        if self.keeps_ledger and out and out.exists() and (note := self._note(out, region)) and not note.exists():
            return f"{out} was made from another image, model or settings. Delete it, or save to another folder."
        return ""

    def check(self, match: Match, region: Region) -> Written | None:
        """Refuse an output that may not be written. Gives it, if an earlier run of this batch has finished it."""
        if (out := self.batch.output_of(match)) is None:
            return None
        note = self._note(out, region)
        is_ours = note is not None and note.exists()
        for path in self.product.paths(out):
            check_output(path, region.inputs, overwrite=self.batch.overwrite or is_ours)
        with contextlib.suppress(OSError, ValueError, TypeError):
            return Written(out, *json.loads(note.read_bytes())) if note and out.exists() else None
        return None

    def make(self, match: Match, monitor: Monitor, *, alone: bool = False) -> Any:
        """`alone`, it takes one thread of the computer that it is on."""
        region, out = self.region(match, monitor), self.batch.output_of(match)
        self.check(match, region)
        if not self.batch.is_many:
            region.tell_differences(monitor)
        with (
            contextlib.nullcontext(SerialRunner())
            if alone
            else runner_for(self.scheduler, len(region.blocks)) as runner
        ):
            if out is None:
                return self.product.in_memory(region, runner, monitor)
            # The first note lets the next run replace an output that this one made just before it was killed.
            if note := self._note(out, region):
                write_part(note, b"")
            written = write_to(out, self.product, region, runner, monitor, overwrite=self.batch.overwrite)
        if note:
            write_part(note, json.dumps([written.count, written.things]).encode())
        return written

    def attempt(self, match: Match, monitor: Monitor = NO_MONITOR, *, alone: bool = True) -> Any:
        """The output, or a sentence on why this image has none."""
        try:
            return self.make(match, monitor, alone=alone)
        except Exception as error:
            # A full disk or a lost cluster would fail every other image too.
            if isinstance(error, Cancelled | OSError | UserError) and not isinstance(error, InputError):
                raise
            return explain(error)

    def _note(self, out: Path, region: Region) -> Path | None:
        return self.ledger and self.ledger / key_of(out.name, region.key, self.product)[:24]


def _apply_to_many(job: _Job, monitor: Monitor) -> Outcome:
    results: dict[str | None, Any] = {}
    small: list[Match] = []
    large: list[Match] = []
    needed, compared = 0.0, evenly(range(len(job.batch.matches)), _MAX_COMPARED)

    def record(match: Match, result: Any) -> None:
        if isinstance(result, Written):
            result = replace(result, path=job.batch.output_of(match) or result.path)
            monitor.report(result)
        results[match.name] = result

    for done, match in enumerate(job.batch.matches):
        monitor.progress("Checking the images", done, len(job.batch.matches))
        try:
            region = job.region(match, monitor)
            if done in compared:
                region.tell_differences(monitor)
        except InputError as error:
            record(match, str(error))
            continue
        if obstacle := job.obstacle(match, region):
            record(match, obstacle)
        elif written := job.check(match, region):
            record(match, written)
        else:
            (small if len(region.plan) <= _FEW_BLOCKS else large).append(match)
            needed += job.product.bytes_a_voxel(region) * sum(block.box.size for block in region.blocks)
    # A large image that is half done needs less, and says so itself when its turn comes.
    if job.ledger and not any(job.ledger.parent.glob(unfinished.folder_for(Path("*")).name)):
        check_disk_space(job.ledger.parent, needed)
    with runner_for(job.scheduler, len(small)) as runner:
        # A worker has another working directory.
        task = replace(job, batch=replace(job.batch, out=job.batch.out and job.batch.out.absolute()))
        timed = monitor if large else with_estimate(monitor, needed if job.ledger else 0, "images")
        with contextlib.closing(runner.map(task.attempt, small, timed, "Images", done=len(results))) as finished:
            for match, result in finished:
                record(match, result)
    for match in large:
        monitor.notice(f"Image {len(results) + 1} of {len(job.batch.matches)}: {match.name}")
        record(match, job.attempt(match, monitor, alone=False))
    ordered = {str(match.name): results[match.name] for match in job.batch.matches}
    failures = {name: reason for name, reason in ordered.items() if isinstance(reason, str)}
    return Outcome({name: output for name, output in ordered.items() if name not in failures}, failures)
