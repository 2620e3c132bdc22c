"""Whether the engine works on a device, and how fast. Needs no data and no window, and takes under five minutes.

    python benchmarks/device.py [--device cuda]

It prints a row for each check, goes on after one that fails, and then ends with status 1.
"""

import argparse
import contextlib
import functools
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from machine import describe_machine

import affseg
from affseg import simulation
from affseg.annotation.pair import Pair
from affseg.blockwise.plan import BlockPlan
from affseg.inference.own_model import predictor_for
from affseg.network.devices import CPU, describe_device, fast_dtype, synchronize
from affseg.network.model import Model, ModelInfo
from affseg.pipelines.datatypes import View
from affseg.pipelines.devices import choose_device
from affseg.pipelines.pictures import ProjectPicture
from affseg.progress import NO_MONITOR, Event, Monitor, Notice
from affseg.session.jobs import Ended, Job
from affseg.session.preview import Previewed
from affseg.session.session import Session
from affseg.settings.choices import apply
from affseg.settings.defaults import choose_settings
from affseg.settings.schema import Settings
from affseg.training.device_trial import measure_step_times, train_and_predict
from affseg.training.events import Paused, Stepped
from affseg.training.trainer import Trainer
from affseg.training.training_set import Surveys, TrainingSet

#: What was checked, what was found, and whether that is good; None for a figure that has no bound.
Row = tuple[str, str, bool | None]

SIMULATIONS = {2: simulation.epithelium, 3: simulation.nuclei}
#: Four blocks, three of them small.
LARGE = {2: (1100, 2100), 3: (40, 300, 200)}
MIN_STEPS = 200
#: A card should take in this many times the patches a second of two cores.
WANTED_GAIN = 30
PATIENCE_SECONDS = 100


class Checks:
    """Of one device, on images with `ndim` axes. `training` comes first, and gives the others their model."""

    def __init__(self, device: torch.device, ndim: int, folder: Path, seconds: float) -> None:
        self.device, self.ndim, self.folder, self.seconds = device, ndim, folder, seconds
        self.pair, self.unseen = (pair_of(SIMULATIONS[ndim](seed=seed)) for seed in (0, 1))
        self.surveys = Surveys([self.pair], (), NO_MONITOR)
        self.model: Model | None = None

    def step_times(self) -> Iterator[Row]:
        if self.device != CPU:
            times = measure_step_times(self.device, self.ndim)
            steps = ", ".join(f"{1000 * step:.1f}" for step in (times.standard, times.thorough, times.large_batch))
            yield "a step: standard, thorough, and with a large batch", f"{steps} ms", None

    def training(self) -> Iterator[Row]:
        """As the window does it: in a thread, with the preview in another."""
        with contextlib.closing(Session(self.folder / f"{self.ndim}D")) as session:
            session.data.add([picture := ProjectPicture.of("sample", self.pair.raw, self.pair)])
            session.data.show(picture)
            session.settings.set_device(str(self.device))
            # Or a fast card could level off, and end, in the middle of the check.
            session.settings.choose({"validation.patience": 10**6})
            window = Window(session, View(self.pair.raw, 0, self.pair.raw.box))
            session.training.start()
            window.wait_until(lambda: window.step >= MIN_STEPS / 2 and window.heard(Previewed))
            session.training.control.pause()
            window.wait_until(lambda: window.heard(Paused))
            paused_at, resume_at = window.step, time.monotonic() + 1
            window.wait_until(lambda: time.monotonic() > resume_at)
            stood_still = session.training.control.live.steps == paused_at
            session.training.control.resume()
            window.wait_until(lambda: window.step > max(MIN_STEPS, paused_at) and window.seconds >= self.seconds)
            yield "pause and resume", f"at step {paused_at}", stood_still
            shown = sorted({preview.step for preview in window.heard(Previewed)})
            yield "preview beside training", f"{len(shown)} sets of weights", len(shown) > 1
            window.view = None
            reserved = reserved_megabytes(self.device)
            session.training.control.stop()
            window.wait_until(lambda: not session.training.is_running)
            self.model = session.model.source.get().own_model
        if self.device.type == "cuda":
            left = reserved_megabytes(self.device)
            yield "memory handed back", f"{reserved:.0f} MB, then {left:.0f} MB", left < reserved
        settings = self.model.settings
        dtype = fast_dtype(self.device) if settings.training.mixed_precision else None
        chosen = f"{settings.network.effort}, batch {settings.training.batch}, {dtype or torch.float32}"
        yield f"training ({chosen})", f"{window.step} steps, {window.step / window.seconds:.1f} a second", None
        for notice in window.heard(Notice):
            yield "notice", notice.text, None
        found = affseg.segment(self.model, self.unseen.raw)
        score = affseg.evaluate(found, self.unseen.labels).ap50
        yield "AP at IoU 0.5 on an unseen image", f"{score:.2f}", score > 0.5

    def blocks(self) -> Iterator[Row]:
        """Several threads segment an image of several blocks, on the device and on the CPU."""
        raw, shape = self.unseen.raw.read()[0], LARGE[self.ndim]
        mirrored = np.pad(raw, [(0, want - have) for want, have in zip(shape, raw.shape, strict=True)], "symmetric")
        image = affseg.open_image(mirrored, axes=self.unseen.raw.space, voxel_size=self.unseen.raw.voxel_size)
        here, on_cpu = (affseg.segment(self.model, image, device=str(each)) for each in (self.device, CPU))
        score = affseg.evaluate(here, on_cpu).ap50
        yield f"objects of {len(BlockPlan(shape))} blocks against the CPU's", f"AP {score:.3f}", score > 0.97
        difference = np.abs(self._predict(self.model) - self._predict(self.model.adjusted({}, CPU))).max()
        yield "prediction against the CPU's", f"differs by up to {difference:.1e}", difference < 0.05

    def out_of_memory(self) -> Iterator[Row]:
        notices: list[Event] = []
        monitor, how = Monitor(notices.append), "real" if self.device.type == "cuda" else "simulated"
        settings = apply(self.model.settings, {"training.batch": 64 if self.device.type == "cuda" else 4})
        with self._trainer(settings, self.device, monitor) as trainer:
            trainer.step()
            with short_of_memory(self.device, trainer.network, trainer.step):
                loss = trainer.step()
            batch = trainer.settings.training.batch
        is_good = bool(notices and loss.isfinite())
        yield f"training out of memory ({how})", f"batch {settings.training.batch}, then {batch}", is_good
        notices.clear()
        whole = self._predict(self.model)
        with short_of_memory(self.device, self.model.network, functools.partial(self._predict, self.model)):
            difference = np.abs(self._predict(self.model, monitor) - whole).max()
        found = f"tiles halved {len(notices)} time(s), differs by up to {difference:.1e}"
        yield f"prediction out of memory ({how})", found, bool(notices) and difference < 0.05

    def speed(self) -> Iterator[Row]:
        """Whole steps with their batches, but without scores and snapshots."""
        settings, seconds = self.model.settings, self.seconds / 5
        with self._trainer(settings, self.device) as trainer:
            steps = rate(trainer.step, self.device, seconds)
            bare = rate(functools.partial(forward_and_backward, trainer, *first_batch(trainer)), self.device, seconds)
        yield "steps a second, against the bare network", f"{steps:.1f} against {bare:.1f}", None
        usual, cores = choose_settings(self.surveys.facts, {}), torch.get_num_threads()
        torch.set_num_threads(min(cores, 2))
        with self._trainer(usual, CPU) as trainer:
            on_cpu, name = rate(trainer.step, CPU, seconds), describe_device(CPU)
        torch.set_num_threads(cores)
        yield f"steps a second, against the {name}", f"{steps:.1f} against {on_cpu:.1f}", None
        gain = steps * settings.training.batch / (on_cpu * usual.training.batch)
        is_enough = gain >= WANTED_GAIN if self.device.type == "cuda" else None
        yield f"patches a second, against the {name}", f"{gain:.1f} times", is_enough

    def _predict(self, model: Model, monitor: Monitor = NO_MONITOR) -> np.ndarray:
        return predictor_for(model, self.unseen.raw, monitor).predict(self.unseen.raw.box, 0).values

    def _trainer(self, settings: Settings, device: torch.device, monitor: Monitor = NO_MONITOR) -> contextlib.closing:
        sampler = TrainingSet(self.surveys, settings, None, (), NO_MONITOR).sampler
        return contextlib.closing(Trainer(ModelInfo.of(settings, self.pair.raw), sampler, device, monitor))


class Window:
    """Does for a session what the panel does: tells it the view, and hears its events."""

    def __init__(self, session: Session, view: View | None) -> None:
        self._session, self.view = session, view
        self._events: list[Event] = []
        self.step, self.seconds = 0, 0.0
        session.jobs.delivered.connect(self._note)

    def heard(self, kind: type) -> list:
        return [event for event in self._events if isinstance(event, kind)]

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"Nothing came of {PATIENCE_SECONDS} s of waiting, at step {self.step}.")
            time.sleep(0.03)
            self._session.look_at(self.view)
            self._session.poll()
            if failure := next((event.error for event in self.heard(Ended) if event.error), None):
                raise RuntimeError(f"A job failed. {failure}")

    def _note(self, job: Job, event: Event) -> None:
        self._events.append(event)
        if isinstance(event, Stepped):
            self.step, self.seconds = event.point.step, event.point.seconds


def pair_of(specimen: simulation.Specimen) -> Pair:
    size = specimen.frame.voxel_size
    return Pair(affseg.open_image(specimen.raw, voxel_size=size), affseg.open_labels(specimen.labels, voxel_size=size))


def reserved_megabytes(device: torch.device) -> float:
    return torch.cuda.memory_reserved(device) / 1e6 if device.type == "cuda" else 0


@contextlib.contextmanager
def short_of_memory(device: torch.device, network: torch.nn.Module, work: Callable[[], object]) -> Iterator[None]:
    """Leave `work` less than it needs. On a card this process's allocator is capped; elsewhere the `network` raises."""
    if device.type != "cuda":
        sizes: list[int] = []

        def refuse_the_first_size(layer: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
            sizes.append(inputs[0].numel())
            if sizes[-1] >= sizes[0]:
                raise torch.OutOfMemoryError("out of memory")

        with network.stem.register_forward_pre_hook(refuse_the_first_size):
            yield
        return
    torch.cuda.reset_peak_memory_stats(device)
    work()
    needed = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved(device) + needed / 2
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(device).total_memory, device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


def first_batch(trainer: Trainer) -> tuple[torch.Tensor, torch.dtype | None]:
    dtype = fast_dtype(trainer.device) if trainer.settings.training.mixed_precision else None
    return trainer.objectives[0].get(0)[0], dtype


def forward_and_backward(trainer: Trainer, raw: torch.Tensor, dtype: torch.dtype | None) -> None:
    """The network alone: no batch is made, and there is no real loss and no update."""
    trainer.network.zero_grad()
    with torch.autocast(trainer.device.type, dtype) if dtype else contextlib.nullcontext():
        logits = trainer.network(raw, ["affinities", "descriptors"])
    sum(head.square().mean() for head in logits.heads.values()).backward()


def rate(work: Callable[[], object], device: torch.device, seconds: float) -> float:
    """Calls a second, after one to warm up."""
    work()
    synchronize(device)
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < seconds:
        work()
        calls += 1
    synchronize(device)
    return calls / (time.perf_counter() - start)


def trial(device: torch.device) -> Iterator[Row]:
    train_and_predict(device)
    yield "the trial that a device must pass", "", True


def passes(check: Callable[[], Iterator[Row]], prefix: str = "") -> bool:
    """Print the rows of a check. Time on a card is scarce, so an error ends only its own check."""
    verdicts = []
    try:
        for title, found, is_good in check():
            verdicts.append("" if is_good is None else "ok" if is_good else "FAILED")
            print(f"| {prefix}{title} | {found} | {verdicts[-1]} |", flush=True)
    except Exception:
        traceback.print_exc()
        return False
    return "FAILED" not in verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device")
    parser.add_argument("--ndim", type=int, nargs="+", choices=(2, 3), default=(2, 3), help="the images' axes")
    parser.add_argument("--seconds", type=float, default=20, help="of each training, at least")
    options, start = parser.parse_args(), time.perf_counter()
    device = choose_device(options.device, Monitor(lambda notice: print(notice.text)))
    print(f"{describe_machine()}; on {describe_device(device)}\n\n| Check | Found | |\n|---|---|---|")
    results = [passes(functools.partial(trial, device))]
    # The projects are kept out of the user's list of recent ones.
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("affseg.store.recent.data_directory", return_value=Path(folder)),
    ):
        for ndim in options.ndim:
            checks = Checks(device, ndim, Path(folder), options.seconds)
            results += [passes(check, f"{ndim}D ") for check in (checks.step_times, checks.training)]
            if checks.model:
                results += [passes(check, f"{ndim}D ") for check in (checks.blocks, checks.out_of_memory, checks.speed)]
    print(f"\n{'Passed' if all(results) else 'FAILED'} in {time.perf_counter() - start:.0f} s.")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
