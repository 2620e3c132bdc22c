import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import dask.array
import numpy as np
import pytest
import tifffile
import torch
import zarr

import affseg
from affseg.blockwise import plan
from affseg.blockwise.ledger import Ledger
from affseg.cli.main import main
from affseg.inference.blocks import MakeFragments, WriteOutputs
from affseg.network.model import load_model
from affseg.pipelines.inputs import RunOptions, gather_inputs
from affseg.pipelines.models import open_model
from affseg.pipelines.segment import segment_images
from affseg.progress import NO_MONITOR
from affseg.store import atomic
from affseg.store.image import ImageSpec

from helpers import cells, write_zarr

BLOCK = (64, 96)
#: With it, the power is cut after every block, and not only after the last of each pass.
LONG = bool(os.environ.get("AFFSEG_LONG_TRIALS"))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setitem(plan.BLOCK, 2, BLOCK)


@pytest.fixture
def interrupt(monkeypatch, capsys):
    """Runs a command until Ctrl-C is pressed in its fourth block."""

    def run_briefly(*arguments):
        begun = []
        with monkeypatch.context() as patch:
            for task in (MakeFragments, WriteOutputs):

                def call(self, block, work=task.__call__):
                    begun.append(block)
                    if len(begun) > 3:
                        raise KeyboardInterrupt
                    return work(self, block)

                patch.setattr(task, "__call__", call)
            assert main(list(map(str, arguments))) == 130
        capsys.readouterr()

    return run_briefly


@pytest.mark.parametrize(
    ("command", "name"), [("segment", "out.zarr"), ("segment", "out.tif"), ("predict", "out.zarr")]
)
def test_unfinished_output_says_so_and_the_same_command_finishes_it(
    run, interrupt, trained, files, tmp_path, command, name
):
    out = tmp_path / "results" / name
    interrupt(command, trained, files.raw, out)
    for path in (out, *out.parent.glob("*"), *out.parent.rglob("0")):
        with pytest.raises(affseg.InputError, match="is unfinished"):
            affseg.open_image(path)
    assert "3 of 6 blocks are done" in run(command, trained, files.raw, out).err
    assert list(out.parent.iterdir()) == [out]
    expected = getattr(affseg, command)(trained, files.raw, tmp_path / "calm.zarr")
    np.testing.assert_array_equal(affseg.open_image(out).read().squeeze(), expected.read())


def test_other_weights_settings_or_voxels_never_resume(run, refusal, interrupt, trained, files, tmp_path):
    project, out = shutil.copytree(trained, tmp_path / "project"), tmp_path / "out.zarr"
    command = ("segment", project, files.raw, out)
    interrupt(*command)
    assert "another model, input or settings" in refusal(*command, "--set", "segment.foreground=0.3")
    model = load_model(project, torch.device("cpu"))
    model.network.boundary_head.bias[0] += 1e-3
    model.save(project / "best.safetensors")
    assert "--overwrite" in refusal(*command)
    zarr.open_array(files.raw)[100, 100] += 1
    assert "--overwrite" in refusal("segment", trained, files.raw, out)
    assert "Going on" not in run(*command, "--overwrite").err
    np.testing.assert_array_equal(affseg.open_labels(out).read(), affseg.segment(project, files.raw).read())


def test_an_old_output_stays_until_its_replacement_is_whole(run, interrupt, trained, files, tmp_path):
    command = ("segment", trained, files.raw, tmp_path / "out.zarr")
    run(*command)
    before = affseg.open_labels(tmp_path / "out.zarr").read()
    interrupt(*command, "--overwrite", "--set", "segment.threshold=0.01")
    old = affseg.open_labels(tmp_path / "out.zarr")
    np.testing.assert_array_equal(old.read(), before)
    assert "unfinished" in old.stored.notes[0]


def test_a_disk_that_is_too_small_is_refused_and_nothing_is_left(run, refusal, trained, files, tmp_path, monkeypatch):
    command = ("predict", trained, files.raw, tmp_path / "new" / "out.zarr")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1_000_000))
    assert "only 1.0 MB are free" in refusal(*command, "--dtype", "float32")
    assert not (tmp_path / "new").exists()
    assert "kB of disk, for" in run(*command).err


def test_dying_at_any_write_changes_nothing(run, trained, files, tmp_path, monkeypatch):
    """What a kill would leave is copied just before a file gets its name, and each copy is then finished."""
    replace_file, writes, remains = atomic.replace_file, itertools.count(), []

    def copying(new, path):
        if next(writes) % 3 == 0:
            remains.append(shutil.copytree(tmp_path / "calm", tmp_path / f"killed {len(remains)}"))
        replace_file(new, path)

    with monkeypatch.context() as patch:
        patch.setattr("affseg.inference.whole_image._MAX_BLOCKS", 1)
        patch.setattr(atomic, "replace_file", copying)
        run("segment", trained, files.raw, tmp_path / "calm/out.zarr")
    assert len(remains) >= 10
    for folder in remains:
        found = affseg.segment(trained, files.raw, folder / "out.zarr").read()
        np.testing.assert_array_equal(found, affseg.open_labels(tmp_path / "calm/out.zarr").read())
        assert [path.name for path in folder.iterdir()] == ["out.zarr"]


def test_a_second_run_is_refused_until_the_first_is_killed(run, refusal, trained, files, tmp_path):
    command = ("segment", trained, files.raw, tmp_path / "out.zarr")
    script = (
        f"import sys; from affseg.blockwise import plan; plan.BLOCK[2] = {BLOCK}\n"
        "from affseg.inference.blocks import ScoreSeams; ScoreSeams.__call__ = lambda *_: input('hanging\\n')\n"
        "from affseg.cli.main import main; main(sys.argv[1:])"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as first:
        try:
            assert first.stdout.readline().startswith(b"hanging")
            assert "is being made by process" in refusal(*command, "--overwrite")
        finally:
            first.kill()
    assert "6 of 6 blocks are done" in run(*command).err
    expected = affseg.segment(trained, files.raw).read()
    np.testing.assert_array_equal(affseg.open_labels(tmp_path / "out.zarr").read(), expected)


def test_bad_files_are_told_at_the_end_and_only_they_are_done_again(run, trained, tmp_path, capsys):
    pictures = {"a": cells().raw[:60, :90], "d large": cells(1).raw, "c volume": np.stack([cells().raw] * 5)}
    for name, picture in pictures.items():
        tifffile.imwrite(tmp_path / f"{name}.tif", picture)
    (tmp_path / "b broken.tif").write_bytes(b"not a picture")
    command = ["segment", str(trained), str(tmp_path / "*.tif"), str(tmp_path / "out")]
    assert main(command) == 2
    printed = capsys.readouterr()
    assert printed.out.count("Wrote") == 2
    assert all(words in printed.err.splitlines()[-1] for words in ("2 of 4 images", "b broken: ", "c volume: "))
    (witness := tmp_path / "out/a.zarr/untouched").touch()
    (tmp_path / "c volume.tif").unlink()
    tifffile.imwrite(tmp_path / "b broken.tif", pictures["a"])
    assert run(*command).out.count("Wrote") == 3
    assert witness.exists()
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.zarr", "b broken.zarr", "d large.zarr"]
    assert main(command) == 2


def test_the_wells_of_a_plate_give_one_output_each(run, trained, tmp_path):
    plate, wells = tmp_path / "plate.zarr", {"A/1": cells().raw[:60, :90], "B/12": cells(1).raw[:60, :90]}
    zarr.create_group(plate, zarr_format=2, attributes={"plate": {"wells": [{"path": well} for well in wells]}})
    for well, raw in wells.items():
        zarr.create_group(
            plate / well / "0", zarr_format=2, attributes={"multiscales": [{"datasets": [{"path": "0"}]}]}
        )
        write_zarr(plate / well / "0/0", raw)
    run("segment", trained, plate, tmp_path / "out", "--keep-affinities")
    for name, raw in zip(("A_1_0", "B_12_0"), wells.values(), strict=True):
        found = affseg.open_labels(tmp_path / f"out/{name}.zarr").read()
        np.testing.assert_array_equal(found, affseg.segment(trained, raw).read())
        kept = affseg.open_image(tmp_path / f"out/{name}_affinities.zarr").read()
        np.testing.assert_allclose(kept / 255, affseg.predict(trained, raw).read(), atol=0.002)


def test_a_time_series_gives_one_output_or_with_a_star_one_for_each_time(run, trained, tmp_path):
    series = write_zarr(tmp_path / "series.zarr", np.stack([cells(0).raw[:60], cells(1).raw[:60]]))
    together = affseg.segment(trained, series, axes="tyx")
    run("segment", trained, series, tmp_path / "out/*.tif", "--axes", "tyx")
    assert together.read(sample=0).max() < together.read(sample=1).min()
    for time in range(2):
        assert affseg.evaluate(tmp_path / f"out/t{time}.tif", together.read(sample=time)).ap[0.9] == 1


def test_outputs_beside_their_images_are_not_taken_for_images(run, trained, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", cells().raw[:60, :90])
    for _ in range(2):
        run("segment", trained, tmp_path / "*.tif", tmp_path / "*_objects.tif", "--overwrite")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tif", "a_objects.tif"]


def test_a_batch_that_keeps_its_ledger_does_only_what_is_new(trained, tmp_path):
    def press():
        inputs = gather_inputs(tmp_path / "*.tif", ImageSpec(), RunOptions(tmp_path / "out/*.tif"), NO_MONITOR)
        return segment_images(open_model(trained), inputs, NO_MONITOR, keep_ledger=True)

    for name in "ab":
        tifffile.imwrite(tmp_path / f"{name}.tif", cells().raw[:60, :90])
    first, made = press(), (tmp_path / "out/a.tif").stat().st_mtime_ns
    assert press() == first
    for name in "bc":
        tifffile.imwrite(tmp_path / f"{name}.tif", cells().raw[:50, :90])
    outcome = press()
    assert (list(outcome.outputs), list(outcome.failures)) == (["a", "c"], ["b"])
    assert "made from another image" in outcome.failures["b"].reason
    assert (tmp_path / "out/a.tif").stat().st_mtime_ns == made


def levels_of(path):
    return {name: array[...] for name, array in zarr.open_group(path, mode="r").arrays()}


@pytest.mark.parametrize("command", [("segment", "--keep-affinities"), ("predict",)], ids=lambda words: words[0])
def test_what_a_power_cut_loses_is_done_again(run, trained, tmp_path, monkeypatch, command):
    """The disk is copied at moments all through a run, and files that were never flushed are spoiled in the copies."""
    monkeypatch.setitem(plan.BLOCK, 2, (64, 128))
    raw, rng = write_zarr(tmp_path / "raw.zarr", cells(1, (64, 300)).raw), np.random.default_rng(0)
    replace_file, fsync, flushed, remains = atomic.replace_file, os.fsync, set(), []

    def flushing(descriptor):
        status = os.fstat(descriptor)
        flushed.add((status.st_ino, status.st_mtime_ns))
        fsync(descriptor)

    def cut_power():
        remains.append(
            shutil.copytree(tmp_path / "calm", tmp_path / f"cut {len(remains)}", ignore=lambda *_: [".lock"])
        )
        for file in sorted(filter(Path.is_file, (tmp_path / "calm").rglob("*"))):
            status, copy = file.stat(), remains[-1] / file.relative_to(tmp_path / "calm")
            if (status.st_ino, status.st_mtime_ns) not in flushed and rng.random() < 0.4:
                content = copy.read_bytes() if copy.exists() else b""
                copy.write_bytes(
                    content[: rng.choice([0, len(content) - 9])].ljust(rng.choice([0, len(content)]), b"\0")
                )
                if rng.random() < 0.3:
                    copy.unlink()

    def moving(new, path):
        replace_file(new, path)
        if path.suffix == ".block" and (path.stem == "2" or LONG):
            cut_power()

    with monkeypatch.context() as patch:
        patch.setattr("affseg.inference.whole_image._MAX_BLOCKS", 1)
        patch.setattr(atomic, "replace_file", moving)
        patch.setattr(os, "fsync", flushing)
        run(*command, trained, raw, tmp_path / "calm/out.zarr")
    told = "".join(run(*command, trained, raw, folder / "out.zarr").err for folder in remains)
    assert "damaged, as by a power cut" in told
    cut_power()
    for folder, output in itertools.product(remains, (tmp_path / "calm").iterdir()):
        np.testing.assert_equal(levels_of(folder / output.name), levels_of(output))


@pytest.mark.parametrize(
    ("command", "gone"),
    [("segment", "raw.zarr"), ("segment", "raw.zarr/2.0"), ("predict", "raw.zarr/2.0"), ("segment", "mask.zarr/2.0")],
)
def test_input_that_vanishes_stops_the_run_and_it_goes_on_when_that_is_back(
    run, trained, tmp_path, monkeypatch, capsys, command, gone
):
    raw = write_zarr(tmp_path / "raw.zarr", cells().raw[:, :96], chunks=BLOCK)
    mask = write_zarr(tmp_path / "mask.zarr", np.ones((192, 96), np.uint8), chunks=BLOCK)
    arguments, enter = (command, trained, raw, tmp_path / "out.zarr", "--mask", mask), Ledger.enter

    def vanishing(ledger, number, entry):
        enter(ledger, number, entry)
        if not (tmp_path / "away").exists():
            (tmp_path / gone).rename(tmp_path / "away")

    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "enter", vanishing)
        assert main(list(map(str, arguments))) == 2
    assert "went away or changed" in capsys.readouterr().err.splitlines()[-1]
    (tmp_path / "away").rename(tmp_path / gone)
    run(*arguments)
    expected = getattr(affseg, command)(trained, cells().raw[:, :96], tmp_path / "calm.zarr", mask=mask)
    np.testing.assert_array_equal(affseg.open_image(tmp_path / "out.zarr").read().squeeze(), expected.read())


def test_a_lazy_array_whose_files_vanish_is_noticed_too(trained, tmp_path, monkeypatch):
    raw, enter = write_zarr(tmp_path / "raw.zarr", cells().raw), Ledger.enter
    monkeypatch.setattr(Ledger, "enter", lambda *given: shutil.rmtree(raw, ignore_errors=True) or enter(*given))
    with pytest.raises(affseg.InputError, match="went away or changed"):
        affseg.segment(trained, dask.array.from_array(zarr.open_array(raw)))
