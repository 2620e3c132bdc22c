"""`affseg outline`, `affseg.outline`, and the download of SAM from a hub that runs within the test."""

import hashlib
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest
import tifffile
from scipy import ndimage
from tiny_sam import save_tiny_sam

import affseg
from affseg.cli.console import Console
from affseg.cli.main import main
from affseg.pipelines import outline
from affseg.progress import Cancelled, CancelToken, Monitor

from helpers import photo, scattered

LABELS = scattered(128, 4)
RAW = photo(LABELS)
POINTS = np.round(ndimage.center_of_mass(LABELS, LABELS, range(1, 5))).astype(int)
BOXES = np.array([[y.start, x.start, y.stop, x.stop] for y, x in ndimage.find_objects(LABELS)])


def assert_outlines(found, truth):
    assert set(np.unique(found)) == set(np.unique(truth))
    for label in np.unique(truth):
        assert ((found == label) & (truth == label)).sum() > 0.75 * ((found == label) | (truth == label)).sum()


def run(folder, prompts, raw=RAW, *options):
    tifffile.imwrite(folder / "raw.tif", raw)
    (folder / "prompts.csv").write_text(prompts)
    return main(["outline", *(str(folder / name) for name in ("raw.tif", "prompts.csv", "out.tif")), *options])


def test_points_are_numbered_before_boxes_and_a_table_is_read_by_its_names(caplog):
    found = affseg.outline(RAW, pd.DataFrame({"X": POINTS[:2, 1], "Y": POINTS[:2, 0]}), BOXES[2:])
    assert_outlines(found, LABELS)
    assert np.array_equal(found, affseg.outline(RAW, POINTS[:2].tolist(), BOXES[2:, [2, 3, 0, 1]]))
    assert "built-in network alone" in caplog.text
    assert not affseg.outline(RAW, []).any()


def test_each_click_keeps_its_id_even_within_one_object(caplog):
    clicks = [POINTS[0] - (0, 4), POINTS[0] + (0, 4), POINTS[0] + (0, 4)]
    found = affseg.outline(RAW, clicks)
    assert [found[tuple(click)] for click in clicks] == [1, 2, 2]
    assert "id 3 is unused" in caplog.text


def test_a_box_in_one_plane_of_a_volume():
    z, y, x = np.ogrid[:20, :40, :48]
    ball = ((z - 9) ** 2 + (y - 20) ** 2 + (x - 26) ** 2 <= 49) * 1
    assert_outlines(affseg.outline(affseg.open_image(photo(ball), axes="zyx"), boxes=[9, 13, 19, 28, 34]), ball)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "nothing to outline"),
        ({"points": [[1, 2, 3]]}, r"each row of points is \(y, x\)"),
        ({"points": [[1, 2], [3]]}, "in numbers"),
        ({"points": [[1, 2], [5, 128]]}, "Row 1 of points has x = 128"),
        ({"points": [[1, np.nan]]}, "no number for x"),
        ({"boxes": [[5, 5, 5, 9]]}, "empty, or lies outside"),
        ({"boxes": [[200, 5, 220, 9]]}, "empty, or lies outside"),
        ({"points": [[1, 2]], "sample": 1}, "no sample 1"),
    ],
)
def test_bad_prompts_are_refused(arguments, message):
    with pytest.raises(affseg.InputError, match=message):
        affseg.outline(RAW, **arguments)


def test_the_command_numbers_the_rows_across_samples_and_keeps_an_earlier_output(tmp_path, capsys):
    rows = ["1;;;{};{};{};{}".format(*BOXES[0]), "0;{};{};;;;".format(*POINTS[1]), "1;{};{}".format(*POINTS[2])]
    prompts = "\n".join(["Sample;Y;X;y0;x0;y1;x1", *rows])
    assert run(tmp_path, prompts, np.array([RAW, RAW]), "--axes=syx") == 0
    assert_outlines(tifffile.imread(tmp_path / "out.tif"), np.array([LABELS * (LABELS == 2), LABELS * (LABELS % 2)]))
    assert run(tmp_path, prompts, np.array([RAW, RAW]), "--axes=syx") == 2
    assert "exists already" in capsys.readouterr().err


@pytest.fixture(scope="module")
def sam_folder(tmp_path_factory):
    return save_tiny_sam(tmp_path_factory.mktemp("sam"))


@pytest.fixture
def hub(sam_folder, tmp_path, monkeypatch):
    """A server of `sam_folder` in the hub's place. Its `fault` may be set to "refused" or "cut off"."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests += 1
            file = sam_folder / self.path.rpartition("/")[2]
            content = file.read_bytes() if file.is_file() else b""
            self.send_response(403 if server.fault == "refused" or not content else 200)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            content = self.do_HEAD()
            is_cut = server.fault == "cut off" and self.path.endswith("safetensors")
            self.wfile.write(content[:1000] if is_cut else content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fault, server.requests = None, 0
        address = f"http://127.0.0.1:{server.server_port}"
        constants = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        # The client waits a second before each retry.
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def answer(monkeypatch, text):
    monkeypatch.setattr(Console, "can_ask", True)
    monkeypatch.setattr("sys.stdin", io.StringIO(text))


@pytest.mark.parametrize("fault", ["refused", "cut off"])
def test_a_download_that_fails_leaves_a_working_tool_and_can_be_repeated(fault, hub, tmp_path, monkeypatch, capsys):
    hub.fault, prompts = fault, "y,x\n{},{}".format(*POINTS[0])
    answer(monkeypatch, "y\nyes\n")
    assert run(tmp_path, prompts) == 0
    assert_outlines(tifffile.imread(tmp_path / "out.tif"), LABELS == 1)
    assert "could not be downloaded" in capsys.readouterr().err
    assert outline.find_sam() is None
    hub.fault = None
    assert run(tmp_path, prompts, RAW, "--overwrite") == 0
    assert f"with SAM from {outline.find_sam()}" in capsys.readouterr().err
    assert not outline.should_offer_sam()


def test_a_download_can_be_cancelled(hub):
    token = CancelToken()
    with pytest.raises(Cancelled):
        outline.download_sam(Monitor(lambda event: token.cancel(), token))
    assert outline.should_offer_sam()


def test_nothing_is_downloaded_unasked_and_a_refusal_is_remembered(hub, tmp_path, monkeypatch, capsys):
    prompts = "y,x\n{},{}".format(*POINTS[0])
    assert run(tmp_path, prompts) == 0
    assert "hf download" in capsys.readouterr().err
    answer(monkeypatch, "\ny\n")
    for questions in (1, 0):
        assert run(tmp_path, prompts, RAW, "--overwrite") == 0
        assert capsys.readouterr().err.count("[y/N]") == questions
    assert hub.requests == 0


def test_a_folder_is_checked_and_remembered_while_it_is_whole(sam_folder, tmp_path):
    with pytest.raises(affseg.InputError, match=r"has no config\.json"):
        outline.use_sam_folder(tmp_path)
    for file in sam_folder.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    assert outline.use_sam_folder(tmp_path) == outline.find_sam() == tmp_path
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert outline.find_sam() is None
    with pytest.raises(affseg.InputError, match="download them again"):
        outline.use_sam_folder(tmp_path)
