"""The README and the manual: their examples run, and what they name exists."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from skimage.measure import regionprops
from skimage.segmentation import find_boundaries

import affseg
from affseg.cli.main import build_parser, main
from affseg.pipelines.models import ModelWord
from affseg.settings.choices import FIELDS, read_settings_file

from helpers import cells, nuclei, write_zarr

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def text_of(page):
    return page.read_text(encoding="utf-8")


def prose_of(page):
    return _FENCED.sub("", text_of(page))


def blocks(page, language):
    return [code for kind, code in _FENCED.findall(text_of(page)) if kind == language]


def sessions(page):
    """The arguments of `affseg` in each shell block, and in each command within a sentence that has no placeholder."""
    inline = [code for code in re.findall(r"`(affseg \w+ [^`]+)`", prose_of(page)) if not re.search("[A-Z]{3}", code)]
    for code in blocks(page, "sh") + [code for code in inline if len(code.split()) > 4]:
        lines = [shlex.split(line, comments=True) for line in code.splitlines()]
        if commands := [words[words.index("affseg") + 1 :] for words in lines if "affseg" in words]:
            yield commands


def examples(find):
    return [pytest.param(x, id=f"{page.stem}-{n}") for page in PAGES for n, x in enumerate(find(page), 1)]


def provide(name, trained):
    """Make the simulated file that an example reads, going by its name, unless an earlier line has written it."""
    path, specimen = Path(name.replace("*", "first")), cells(1, (64, 64))
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    data = specimen.labels if re.search("label|object|mask", name) else specimen.raw
    if re.search("project|packed", name):
        shutil.copytree(trained, path)
    elif path.suffix == ".toml":
        path.write_text(blocks(ROOT / "docs" / "settings.md", "toml")[0], encoding="utf-8")
    elif name == "dots.csv":
        path.write_text("y,x\n" + "".join(f"{y},{x}\n" for y, x in (r.centroid for r in regionprops(specimen.labels))))
    elif "affs" in name:
        labels = nuclei().labels
        write_zarr(path, np.float32([(labels > 0) & (labels == np.roll(labels, 1, axis)) for axis in range(3)]))
    elif "probabilities" in name:
        is_boundary = find_boundaries(specimen.labels)
        write_zarr(path, np.float32([is_boundary * 0, ~is_boundary, is_boundary]))
    elif name == "plate.zarr":
        write_plate(path, data)
    elif name == "movie.tif":
        tifffile.imwrite(path, np.float32([data, data]), imagej=True, metadata={"axes": "TYX"})
    elif name.startswith("stained/"):
        tifffile.imwrite(path, np.float32([data, data]), imagej=True, metadata={"axes": "CYX"})
    elif path.suffix == ".tif":
        tifffile.imwrite(path, data)
    else:
        write_zarr(path, data)


def write_plate(path, data):
    import zarr

    axes = [{"name": name, "type": "space"} for name in "yx"]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1]}]}
    plate = zarr.create_group(path, zarr_format=2, attributes={"plate": {"wells": [{"path": "B/3"}]}})
    well = plate.create_group("B/3", attributes={"well": {"images": [{"path": "0"}]}})
    field = well.create_group("0", attributes={"multiscales": [{"version": "0.4", "axes": axes, "datasets": [level]}]})
    field.create_array("0", data=data)


def inputs_of(options):
    roles = ("model", "path", "raw", "labels", "dots", "mask", "segmentation", "truth", "start", "settings")
    values = [getattr(options, role, None) or [] for role in roles]
    values += [path for _, path in getattr(options, "inside", None) or []]
    if options.command == "train" and not options.raw:
        values.append(options.project)
    names = [str(name) for value in values for name in (value if isinstance(value, list) else [value])]
    return [name for name in names if name not in list(ModelWord)]


def teach_classes(project):
    from release.example import teach_object_classes

    teach_object_classes(project, cells().raw)


@pytest.mark.parametrize("commands", examples(sessions))
def test_the_commands_of_an_example_succeed(commands, trained, tmp_path, monkeypatch, capsys):
    """As they are written, but with a short budget, and without the cluster that they may name."""
    monkeypatch.chdir(tmp_path)
    for arguments in commands:
        options = build_parser().parse_args(arguments)
        if options.command == "gui":
            continue
        for name in inputs_of(options):
            provide(name, trained)
        if getattr(options, "classes", None):
            teach_classes(options.classes)
        if getattr(options, "scheduler", None):
            arguments = [word for word in arguments if word not in ("--scheduler", options.scheduler)]
        if options.command in ("train", "pretrain"):
            arguments = [*arguments, "--seconds=0.2", "--set=snapshots.interval=0"]
        if (out := getattr(options, "out", None)) and out.is_file():
            out.unlink()  # The lines of this block are alternatives.
        assert main(arguments) == 0, capsys.readouterr().err
        assert not out or list(Path().glob(out.as_posix()))


@pytest.mark.parametrize("code", examples(lambda page: blocks(page, "python")))
def test_a_python_example_runs(code, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "dask_jobqueue" in code:
        pytest.skip("It needs a batch system.")
    for name in re.findall(r'(?:measure\(|raw=)"([^"]+)"', code):
        provide(name, trained)
    exec(code, names := {"affseg": affseg, "labels": cells().labels, "image": cells().raw})
    assert len(names["table"]) > 10


@pytest.mark.parametrize("code", examples(lambda page: blocks(page, "toml")))
def test_a_settings_file_is_accepted(code, tmp_path):
    (tmp_path / "settings.toml").write_text(code, encoding="utf-8")
    assert len(read_settings_file(tmp_path / "settings.toml")) == code.count(" = ")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_settings_and_scripts_that_a_page_names_exist(page):
    sections = "|".join({key.partition(".")[0] for key in FIELDS})
    assert set(re.findall(rf"(?:`|--set )((?:{sections})\.\w+)[`=]", text_of(page))) <= set(FIELDS)
    for script in re.findall(r"\b(?:scripts|benchmarks|tests)/[\w/]+\.\w+", text_of(page)):
        assert (ROOT / script).is_file()


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text_of(PAGES[0])] == []
