"""Predicting or segmenting one image or a batch, into files or in memory. Loads torch.

An output is built beside its place, where the same job can resume it, and is moved there once it is whole.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from affseg.analysis.correcting.corrections import Corrections
from affseg.analysis.reviewing.queue import ReviewQueue
from affseg.annotation.file_matching import Match
from affseg.blockwise.cluster import open_runner
from affseg.blockwise.events import Written
from affseg.blockwise.forecast import check_disk_space, with_estimate
from affseg.blockwise.ledger import LOCK, discard, locked_job
from affseg.blockwise.runner import Runner, SerialRunner
from affseg.errors import InputError, explain
from affseg.inference import whole_image
from affseg.inference.domain_shift import evenly_spaced
from affseg.inference.identity import InputState
from affseg.inference.predictor import AffinityModel
from affseg.inference.region import Region
from affseg.inference.result import OUTPUTS, Segmentation
from affseg.inference.whole_image import local_runner
from affseg.network.outputs import CANNOT_SEGMENT
from affseg.pipelines.datatypes import BatchResult, Failure, ends_batch
from affseg.pipelines.inputs import Inputs, Roi, affinities_path
from affseg.progress import NO_MONITOR, Monitor
from affseg.store import unfinished
from affseg.store.atomic import flush, put_in_place, remove, write_part
from affseg.store.image import Image, Labels
from affseg.store.keys import key_of
from affseg.store.locking import locked
from affseg.store.saving import check_takes_image, is_one_file, is_own_result, save

_WORK_PREFIX = "job-"
#: Images with no more blocks than this are shared out among the workers whole; larger ones, block by block.
_FEW_BLOCKS = 2
#: So many images of a batch are compared with the training data. Each is read for that before any work begins.
_MAX_COMPARED = 48

_Output = Written | Image | Labels


@dataclass(frozen=True)
class Reviewed(Written):
    """Objects that have been written, with what their file does not say of how far to trust them."""

    #: Of each object, by id. Empty if an earlier version wrote them.
    confidence: tuple[float, ...] = field(default=(), repr=False)
    #: Sentences on how the image is unlike the training data.
    differences: tuple[str, ...] = ()
    is_from_earlier_run: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class PredictTask:
    """Making the network's outputs. Without a `dtype` they are uint8 in a file, and float32 in memory."""

    dtype: str | None = None
    key_name = "Predicting"

    def bytes_per_voxel(self, region: Region) -> float:
        return whole_image.output_bytes(region, self.dtype or np.uint8)

    def in_memory(self, region: Region, runner: Runner, monitor: Monitor) -> Image:
        return whole_image.predict_image(region, None, runner, monitor, self.dtype or np.float32)

    def write(self, region: Region, work: Path, out: Path, runner: Runner, monitor: Monitor) -> Written:
        outputs = whole_image.predict_image(region, work, runner, monitor, self.dtype or np.uint8)
        if is_one_file(out):
            save(outputs, work / out.name, monitor)
        _move(work / (out.name if is_one_file(out) else whole_image.IMAGE), out)
        return Written(out, outputs.channels, "channels")


@dataclass(frozen=True)
class SegmentTask:
    """Making objects. With `keep_affinities`, the network's outputs are written beside them, as uint8."""

    keep_affinities: bool = False
    key_name = "Segmenting"

    def bytes_per_voxel(self, region: Region) -> float:
        return whole_image.segmentation_bytes(region, keep_outputs=self.keep_affinities)

    def in_memory(self, region: Region, runner: Runner, monitor: Monitor) -> Labels:
        if self.keep_affinities:
            raise InputError("Affinities are kept beside the output, so give a path for that.")
        return whole_image.segment_image(region, None, runner, monitor).objects

    def write(self, region: Region, work: Path, out: Path, runner: Runner, monitor: Monitor) -> Written:
        # One block has nothing to resume from, and for a small picture the files would take longer than the network.
        needs_files = len(region.plan) > 1 or self.keep_affinities or runner.is_remote
        folder = work / "segmentation" if needs_files else None
        segmentation = whole_image.segment_image(region, folder, runner, monitor, keep_outputs=self.keep_affinities)
        written = self.describe(segmentation, region, out)
        if is_one_file(out):
            save(segmentation.objects, work / out.name, monitor)
        else:
            whole_image.write_objects(segmentation.objects, region, work, runner, monitor)
        if folder and segmentation.outputs:
            _move(folder / OUTPUTS, affinities_path(out))
        elif out.exists() and is_own_result(affinities_path(out)):
            monitor.notice(f"{affinities_path(out)} is from an earlier run, and may not belong to the new objects.")
        _move(work / (out.name if is_one_file(out) else whole_image.IMAGE), out)
        return written

    def describe(self, segmentation: Segmentation, region: Region, out: Path) -> Written:
        return Written(out, segmentation.count)


@dataclass(frozen=True)
class _ReviewTask(SegmentTask):
    def describe(self, segmentation: Segmentation, region: Region, out: Path) -> Reviewed:
        confidence = ReviewQueue(Corrections(segmentation).current).confidence()
        differences = region.whole.domain_shift(range(region.raw.samples))
        return Reviewed(out, segmentation.count, confidence=tuple(confidence.tolist()), differences=tuple(differences))


def predict_images(model: AffinityModel, inputs: Inputs, monitor: Monitor, *, dtype: str | None = None) -> BatchResult:
    """As `segment_images`, for the network's outputs."""
    if dtype not in (None, "uint8", "float32"):
        raise InputError(f"Outputs cannot be stored as {dtype}. Choose 'uint8' or 'float32'.")
    if inputs.options.out:
        check_takes_image(inputs.options.out)
    return _Run(model, inputs, PredictTask(dtype)).apply(monitor)


def segment_images(model: AffinityModel, inputs: Inputs, monitor: Monitor, *, keep_ledger: bool = False) -> BatchResult:
    """Segment each image, and report each file as `Written`. A bad image of a batch is a `Failure`, not an error.

    The same call resumes a batch that was stopped, or that had failures. With `keep_ledger` it also resumes a finished
    one, and an output that is in the way fails only its own image.
    """
    if model.own_model and not model.own_model.info.can_segment:
        raise InputError(CANNOT_SEGMENT)
    task = SegmentTask(bool(inputs.options.keep_outputs))
    return _Run(model, inputs, task, keep_ledger).apply(monitor)


def segment_and_review(model: AffinityModel, inputs: Inputs, monitor: Monitor) -> BatchResult:
    """As `segment_images` with a ledger that is kept. Each file is reported as `Reviewed`."""
    return _Run(model, inputs, _ReviewTask(bool(inputs.options.keep_outputs)), keeps_ledger=True).apply(monitor)


def runner_for(scheduler: str | None, items: int) -> contextlib.AbstractContextManager[Runner]:
    """The cluster at the address `scheduler`, or else local threads for so many blocks or images."""
    return open_runner(scheduler, local_runner(items))


@dataclass(frozen=True)
class _Run:
    """One task on all the inputs. It is pickled to reach the workers of a cluster."""

    model: AffinityModel
    inputs: Inputs
    task: PredictTask | SegmentTask
    keeps_ledger: bool = False
    #: The files of a series, which are listed once for all its frames.
    series_state: InputState | None = None

    def apply(self, monitor: Monitor) -> BatchResult:
        options = self.inputs.options
        if options.scheduler and options.out is None:
            raise InputError("The workers of a cluster write to the disk, so give a path for the output.")
        if self.inputs.single:
            region = self._region(self.inputs.single, monitor)
            region.report_differences(monitor)
            with runner_for(options.scheduler, len(region.blocks)) as runner:
                output = self._process(region, options.out, runner, monitor)
            if isinstance(output, Written):
                monitor.report(output)
            return BatchResult({"": output}, {})
        series = self.inputs.series
        run = replace(self, series_state=InputState(series, is_shared=True)) if series else self
        with self._ledger_lock():
            result = run._apply_to_batch(monitor.without_repeats())
            is_resumable = self.keeps_ledger or (result.failures and result.outputs)
            if self._ledger and not is_resumable:
                discard(self._ledger)
            elif self._ledger and not result.failures:
                unfinished.unmark(self._ledger)
        return result

    def _region(self, roi: Roi, monitor: Monitor) -> Region:
        return Region(self.model, roi.image, roi.box, roi.mask, roi.sample, monitor, self.series_state)

    def _process(self, region: Region, out: Path | None, runner: Runner, monitor: Monitor) -> _Output:
        if out is None:
            return self.task.in_memory(region, runner, monitor)
        entry = self._ledger_entry(out, region)
        if entry:
            _begin_entry(entry, self._name_in_ledger(out))
        folder, key = unfinished.folder_for(out), key_of(region.key, self.task)
        with locked_job(folder, key, str(out), overwrite=self.inputs.options.overwrite) as is_resumed:
            if not is_resumed:
                for other in list(folder.glob(f"{_WORK_PREFIX}*")):
                    remove(other)
            # The workers of a run that was killed may still be writing, so each job has a folder of its own.
            written = self.task.write(region, folder / f"{_WORK_PREFIX}{key[:12]}", out, runner, monitor)
            discard(folder)
        with contextlib.suppress(OSError):
            folder.rmdir()
        if entry:
            review = [written.confidence, written.differences] if isinstance(written, Reviewed) else []
            write_part(entry, json.dumps([written.count, written.things, *review]).encode())
        return written

    def _apply_to_batch(self, monitor: Monitor) -> BatchResult:
        inputs, options = self.inputs, self.inputs.options
        results: dict[str | None, _Output | Failure] = {}

        def record(match: Match, result: _Output | Failure) -> None:
            if isinstance(result, Written):
                result = replace(result, path=inputs.output_of(match) or result.path)
                monitor.report(result)
            results[match.name] = result

        small, large, needed_bytes = self._check_batch(record, monitor)
        # A large image that is half done needs less, and checks the room itself when its turn comes.
        if self._ledger and not any(self._ledger.parent.glob(unfinished.folder_for(Path("*")).name)):
            check_disk_space(self._ledger.parent, needed_bytes)
        if self._ledger:
            unfinished.mark(self._ledger, key_of(inputs.pattern))
        # A worker has another working directory.
        absolute = replace(options, out=options.out and options.out.absolute())
        # It is pickled for each image, so it goes without the list of them all.
        alone = Inputs((), inputs.pattern, inputs.spec, absolute, series=inputs.series)
        on_worker = replace(self, inputs=alone)._attempt
        timed = monitor if large else with_estimate(monitor, needed_bytes if self._ledger else 0, "images")
        with (
            runner_for(options.scheduler, len(small)) as runner,
            contextlib.closing(runner.map(on_worker, small, timed, "Images", done=len(results))) as finished,
        ):
            for match, result in finished:
                record(match, result)
        for match in large:
            monitor.notice(f"Image {len(results) + 1} of {len(inputs.matches)}: {match.name}")
            record(match, self._attempt(match, monitor, in_parallel=True))
        ordered = [(str(match.name), results[match.name]) for match in inputs.matches]
        return BatchResult(
            {name: result for name, result in ordered if not isinstance(result, Failure)},
            {name: result for name, result in ordered if isinstance(result, Failure)},
        )

    def _check_batch(
        self, record: Callable[[Match, Written | Failure], None], monitor: Monitor
    ) -> tuple[list[Match], list[Match], float]:
        """The small and the large images that are still to do, and their bytes on the disk. `record` gets the others.

        No image stays open, since a batch may not fit in memory.
        """
        matches = self.inputs.matches
        small: list[Match] = []
        large: list[Match] = []
        needed_bytes = 0.0
        compared = evenly_spaced(range(len(matches)), _MAX_COMPARED)
        for number, match in enumerate(matches):
            monitor.progress("Checking the images", number, len(matches))
            try:
                roi = self.inputs.open(match, monitor)
                region = self._region(roi, monitor)
                if number in compared:
                    region.report_differences(monitor)
            except InputError as error:
                record(match, Failure(str(error)))
                continue
            out = self.inputs.output_of(match)
            if out and (result := self._check_output(out, roi, region)):
                record(match, result)
                continue
            group = small if len(region.plan) <= _FEW_BLOCKS else large
            group.append(match)
            needed_bytes += self.task.bytes_per_voxel(region) * sum(block.box.size for block in region.blocks)
        return small, large, needed_bytes

    def _check_output(self, out: Path, roi: Roi, region: Region) -> Written | Failure | None:
        """None if `out` is to be written, or its result if an earlier run of this batch has finished it."""
        entry = self._ledger_entry(out, region)
        is_ours = entry is not None and entry.exists()
        is_resumed = self._ledger is not None and unfinished.is_marked(self._ledger)
        if out.exists() and not is_ours and is_resumed and not (self.keeps_ledger or self.inputs.options.overwrite):
            raise InputError(
                f"{out} was made before {roi.image.name}, the model or the settings changed. To make such results "
                "again, and to finish the batch, allow them to be replaced (--overwrite)."
            )
        if self.keeps_ledger and out.exists() and not is_ours and not self.inputs.options.overwrite:
            return Failure(
                f"{out} was made from another image, model or settings. Delete it, save to another folder, or allow "
                "it to be replaced (--overwrite)."
            )
        if entry and out.exists():
            with contextlib.suppress(OSError, ValueError, TypeError):
                return self._recalled(out, *json.loads(entry.read_bytes()))
        self.inputs.options.check_outputs(out, roi, replacing=is_ours)
        return None

    def _recalled(self, out: Path, count: int, things: str, confidence: Any = (), differences: Any = ()) -> Written:
        """The result of an earlier run, from the fields of its entry in the ledger."""
        if isinstance(self.task, _ReviewTask):
            return Reviewed(out, count, things, tuple(confidence), tuple(differences), is_from_earlier_run=True)
        return Written(out, count, things)

    def _attempt(self, match: Match, monitor: Monitor = NO_MONITOR, *, in_parallel: bool = False) -> _Output | Failure:
        """Process one image of a batch: in this thread, or with its blocks shared out `in_parallel`."""
        try:
            region = self._region(self.inputs.open(match, monitor), monitor)
            out = self.inputs.output_of(match)
            if not in_parallel:
                return self._process(region, out, SerialRunner(), monitor)
            with runner_for(self.inputs.options.scheduler, len(region.blocks)) as runner:
                return self._process(region, out, runner, monitor)
        except Exception as error:
            if ends_batch(error):
                raise
            return Failure(explain(error))

    @property
    def _ledger(self) -> Path | None:
        """The folder that records which outputs of a batch have been begun, and which finished."""
        inputs, out = self.inputs, self.inputs.options.out
        if inputs.single or out is None:
            return None
        return inputs.place / f"{unfinished.BATCH_PREFIX}{key_of(inputs.pattern, out.absolute().name)[:12]}"

    def _name_in_ledger(self, out: Path) -> str:
        return out.relative_to(self.inputs.place).as_posix()

    def _ledger_entry(self, out: Path, region: Region) -> Path | None:
        return self._ledger and self._ledger / key_of(self._name_in_ledger(out), region.key, self.task)[:24]

    @contextlib.contextmanager
    def _ledger_lock(self) -> Iterator[None]:
        ledger = self._ledger
        if ledger is None:
            yield
            return
        with locked(ledger / LOCK, lambda holder: f"This batch is being done by {holder}. Wait for it, or stop it."):
            yield
        with contextlib.suppress(OSError):
            ledger.rmdir()


def _begin_entry(entry: Path, name: str) -> None:
    """Record in a batch's ledger that the output `name` is begun, in the place of what an earlier job recorded."""
    latest = entry.with_name(f"latest-{key_of(name)[:24]}")
    with contextlib.suppress(FileNotFoundError, ValueError):
        entry.with_name(latest.read_text()).unlink()
    write_part(latest, entry.name.encode())
    # An empty entry lets the next run replace an output that this one made just before it was killed.
    write_part(entry, b"")


def _move(image: Path, out: Path) -> None:
    flush(image)
    put_in_place(image, out)
