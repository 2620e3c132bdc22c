"""Every server here is started by the tests, on the loopback address."""

import functools
import http.server
import os
import re
import threading
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import zarr
from untrusted.mutations import restate, unpack_example

import affseg
from affseg import InputError, open_image, open_labels
from affseg.inference.result import open_segmentation
from affseg.session.session import Session
from affseg.store.browsing import levels_of, list_images
from affseg.store.saving import save

from helpers import TINY, cells, write_zarr


@pytest.fixture(autouse=True)
def no_way_out(monkeypatch):
    """No proxy, profile or key of the developer's is used, and no metadata service is asked for one."""
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("affseg.store.formats.remote.FIRST_WAIT", timedelta(milliseconds=1))


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves ranges of files, after answering with each status in `server.faults`."""

    def do_GET(self):
        file, wanted = (
            Path(self.translate_path(self.path)),
            re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"] or ""),
        )
        self.server.asked += 1
        if self.server.faults:
            return self.send_error(self.server.faults.pop())
        if not (wanted and file.is_file()):
            return super().do_GET()
        content = file.read_bytes()
        start, stop = (
            (int(wanted[1]), int(wanted[2]) + 1) if wanted[1] else (len(content) - int(wanted[2]), len(content))
        )
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{len(content)}")
        self.send_header("Content-Length", str(stop - start))
        self.end_headers()
        return self.wfile.write(content[start:stop])

    def log_message(self, *_):
        pass


@pytest.fixture
def web(tmp_path):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path))
    server.asked, server.faults, server.url = 0, [], f"http://127.0.0.1:{server.server_port}"
    server.socket.listen(128)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def bucket(no_way_out, monkeypatch):
    """Uploads a folder to the bucket `lab` of an S3 server."""
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", endpoint)
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    client = boto3.Session(**keys, region_name="us-east-1").client("s3", endpoint_url=endpoint)
    client.create_bucket(Bucket="lab")

    def upload(folder, access):
        for file in filter(Path.is_file, folder.rglob("*")):
            key = file.relative_to(folder.parent).as_posix()
            client.put_object(Bucket="lab", Key=key, Body=file.read_bytes(), ACL=access)
        return f"s3://lab/{folder.name}"

    yield upload
    server.stop()


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {"shards": (4, 16, 16)}])
def test_an_array_on_a_web_server_reads_as_on_the_disk(web, tmp_path, volume, layout):
    volume[:4] = 0
    zarr.create_array(tmp_path / "é [1].zarr" / "raw", data=volume, chunks=(2, 8, 8), **layout)
    for name in ("é [1]", "%C3%A9%20%5B1%5D"):
        image = open_image(f"{web.url}/{name}.zarr/raw")
        assert np.array_equal(image.read(np.s_[1:, 3:9, :])[0], volume[1:, 3:9])


def test_a_pyramid_on_a_web_server_has_its_levels(web, tmp_path):
    save(open_labels(np.ones((300, 300), np.uint8), voxel_size=(2, 3)), tmp_path / "a.ome.zarr")
    assert [level.voxel_size for level in levels_of(open_labels(f"{web.url}/a.ome.zarr/"))] == [(2, 3), (4, 6)]


def test_consolidated_metadata_lists_what_a_web_server_does_not(web, tmp_path, volume):
    group = zarr.create_group(tmp_path / "a.zarr", zarr_format=2)
    for name in ("train/raw", "train/labels"):
        group.create_array(name, data=volume)
    with pytest.raises(InputError, match="name the array"):
        open_image(f"{web.url}/a.zarr")
    zarr.consolidate_metadata(tmp_path / "a.zarr")
    assert [(e.names, e.kind) for e in list_images(f"{web.url}/a.zarr")] == [
        (("train", "labels"), "labels"),
        (("train", "raw"), "image"),
    ]


def test_a_passing_failure_is_retried_and_a_lasting_one_never_gives_zeros(web, tmp_path, volume):
    write_zarr(tmp_path / "a.zarr", volume)
    web.faults += [503, 500]
    image = open_image(f"{web.url}/a.zarr")
    web.faults += [503, 429]
    assert np.array_equal(image.read()[0], volume)
    for status in (503, 403):
        web.faults[:] = [status] * 50
        with pytest.raises(InputError, match="server"):
            image.read()


def test_a_server_that_goes_away_is_named(web, tmp_path, volume):
    write_zarr(tmp_path / "a.zarr", volume)
    image = open_image(f"{web.url}/a.zarr")
    web.shutdown()
    web.server_close()
    for attempt in (image.read, lambda: open_image(f"{web.url}/a.zarr")):
        with pytest.raises(InputError, match=rf"server of {web.url}/a\.zarr does not answer"):
            attempt()


@pytest.mark.parametrize("name", ["a.tif", "a.zarr?signature=1"])
def test_other_addresses_are_to_be_downloaded(web, name):
    with pytest.raises(InputError, match="Download"):
        open_image(f"{web.url}/{name}")


def test_a_project_remembers_an_address(web, tmp_path):
    write_zarr(tmp_path / "raw.zarr", cells().raw)
    affseg.train(tmp_path / "project", f"{web.url}/raw.zarr", cells().labels, steps=1, settings=TINY, device="cpu")
    assert affseg.train(tmp_path / "project", steps=1, device="cpu").info.step > 0
    assert not list(tmp_path.glob("project/data/raw*"))


def test_a_server_that_only_a_project_names_is_not_contacted(web, tmp_path):
    project, address = unpack_example(tmp_path) / "project", f"{web.url}/raw.zarr"
    (result,) = project.glob("results/*/segmentation-*")
    write_zarr(tmp_path / "raw.zarr", open_image(tmp_path / "cells.tif").read()[0])
    restate(project / "project.json", {"training.0.raw.source.path": address})
    restate(result / "segmentation.json", {"image.path": address})
    openings = (lambda: Session(project).close(), lambda: open_segmentation(result))
    for opening in (*openings, lambda: affseg.train(project, steps=1, device="cpu")):
        with pytest.raises(InputError, match="not used that server"):
            opening()
    assert web.asked == 0
    open_image(address)
    for opening in openings:
        opening()


def test_a_public_bucket_is_read_and_listed_without_a_key(bucket, tmp_path, volume):
    write_zarr(tmp_path / "open.zarr" / "deep" / "raw", volume)
    assert np.array_equal(open_image(bucket(tmp_path / "open.zarr", "public-read")).read()[0], volume)


def test_a_private_bucket_needs_a_key(bucket, tmp_path, volume, monkeypatch):
    address = bucket(write_zarr(tmp_path / "closed.zarr", volume, zarr_format=3), "private")
    with pytest.raises(InputError, match="AWS_ACCESS_KEY_ID"):
        open_image(address)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "dummy")
    assert np.array_equal(open_image(address).read()[0], volume)


class Regional(Handler):
    """As S3 is for a bucket in Frankfurt: it names the region, and serves only requests that are signed for it."""

    def do_HEAD(self):
        self.send_response(301)
        self.send_header("x-amz-bucket-region", "eu-central-1")
        self.end_headers()

    def do_GET(self):
        if "/eu-central-1/s3/" not in self.headers["Authorization"]:
            return self.send_error(400)
        if "list-type" not in self.path:
            return super().do_GET()
        self.send_response(200)
        self.end_headers()
        return self.wfile.write(b"<ListBucketResult></ListBucketResult>")


def test_the_region_of_a_bucket_is_asked_of_its_server_unless_it_is_set(web, tmp_path, volume, monkeypatch):
    write_zarr(tmp_path / "lab" / "a.zarr", volume)
    web.RequestHandlerClass = functools.partial(Regional, directory=tmp_path)
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "dummy")
    assert np.array_equal(open_image("s3://lab/a.zarr").read()[0], volume)
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    with pytest.raises(InputError, match="AWS_REGION"):
        open_image("s3://lab/a.zarr")
