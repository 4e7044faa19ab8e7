import shutil
import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch

from tests.runs import pretrain, weights
from uniter.cli.main import main
from uniter.config import Url, locate
from uniter.data import remote
from uniter.data.cache import cache_folder
from uniter.data.store import FeatureStore, Manifest, Regions, StoreWriter
from uniter.data.store.shards import IMAGES_PER_PIECE
from uniter.errors import UniterError

IMAGES, SHARD = 70, 20


def write_store(folder, seed=0):
    rng = np.random.default_rng(seed)
    manifest = Manifest(detector={}, feature_size=64, num_classes=0)
    with StoreWriter(folder, manifest, images_per_shard=SHARD) as writer:
        for image in range(IMAGES):
            count = 1 + image % 3
            arrays = rng.random((count, 64)), rng.random((count, 4)), rng.random(count)
            writer.add(str(image), Regions(*arrays))
    return FeatureStore(folder)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("UNITER_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def local(tmp_path):
    return write_store(tmp_path / "store")


@pytest.fixture
def url(local):
    return f"file://{local.folder}"


@pytest.fixture
def fetched(monkeypatch):
    """Each range of a shard that is asked for."""
    ranges, read = [], remote.read_bytes

    def record(url, start=None, end=None):
        ranges.extend([] if start is None else [(url.name, start)])
        return read(url, start, end)

    monkeypatch.setattr(remote, "read_bytes", record)
    return ranges


def assert_same(store, local):
    rows = np.random.default_rng(0).integers(IMAGES, size=4 * IMAGES)
    for name in local.manifest.shapes(0):
        ours, theirs = (np.concatenate(source.views(name, rows)) for source in (store, local))
        np.testing.assert_array_equal(ours, theirs)


def test_only_what_is_read_is_fetched_and_once_for_all_readers(local, url, fetched):
    FeatureStore(url).views("boxes", np.array([SHARD, SHARD + IMAGES_PER_PIECE - 1]))
    assert [name for name, _ in fetched] == ["0000-000001.tar"]
    with ThreadPoolExecutor(4) as ranks:
        list(ranks.map(lambda _: assert_same(FeatureStore(url), local), range(4)))
    assert len(fetched) == len(set(fetched)) == 3 * 3 + 2


def test_the_cache_keeps_to_its_limit_and_to_what_was_used_last(local, url, fetched, monkeypatch):
    monkeypatch.setenv("UNITER_CACHE_GB", "0.00015")
    store = FeatureStore(url)
    for row in range(IMAGES):
        np.testing.assert_array_equal(store[row].features, local[row].features)
        assert sum(piece.stat().st_size for piece in cache_folder("pieces").iterdir()) <= 150_000
    count = len(fetched)
    store[IMAGES - 1]
    assert len(fetched) == count
    assert_same(store, local)
    assert len(fetched) > count


@pytest.mark.parametrize("damage", [lambda piece: piece[::-1], lambda piece: piece[:9]])
def test_a_damaged_cache_is_fetched_again(local, url, damage):
    assert_same(store := FeatureStore(url), local)
    for kind, pattern in ("pieces", "*"), ("indexes", "*/*.arrow"), ("downloads", "*/*.json"):
        files = list(cache_folder(kind).glob(pattern))
        assert files
        for file in files:
            content = damage(file.read_bytes())
            file.unlink()
            file.write_bytes(content)
    assert_same(store, local)
    assert_same(FeatureStore(url), local)


def test_a_store_that_is_written_anew_or_damaged(local, url):
    assert_same(FeatureStore(url), local)
    shutil.rmtree(local.folder)
    local = write_store(local.folder, seed=1)
    assert_same(FeatureStore(url), local)

    shutil.rmtree(cache_folder("pieces"))
    shard, intact = local.shard_of(3), local[3].features.tobytes()
    shard.write_bytes(shard.read_bytes().replace(intact, intact[::-1]))
    with pytest.raises(UniterError, match=f"{url}/{shard.name} has damaged features for .*'3'"):
        FeatureStore(url)[3]
    shard.write_bytes(b"cut")
    with pytest.raises(UniterError, match="is cut off"):
        FeatureStore(url)


def test_a_web_server(local):
    pytest.importorskip("aiohttp")
    handler = partial(SimpleHTTPRequestHandler, directory=local.folder.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            assert_same(FeatureStore(f"http://127.0.0.1:{server.server_port}/store"), local)
        finally:
            server.shutdown()


def test_plain_messages_without_credentials():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(UniterError, match=f"^ftp://{host}/store/manifest.json cannot be read"):
            FeatureStore(f"ftp://me:hunter2@{host}/store")
    with pytest.raises(UniterError, match="not a feature store"):
        FeatureStore("memory://nothing/here")
    with pytest.raises(UniterError, match="Protocol not known"):
        FeatureStore("nosuch://bucket/store")
    fsspec.register_implementation("absent", "absent_package.Files", True, "Install absent-package")
    with pytest.raises(UniterError, match="needs another package: Install absent-package"):
        FeatureStore("absent://bucket/store")


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("s3://bucket/a@b", "s3://bucket/a@b/x"),
        ("https://me:hunter2@host:80/a/?token=hunter2", "https://host:80/a/x"),
        ("s3://KEY:hun/ter+hunter2@bucket/a", "s3://bucket/a/x"),
        ("zip://a::ftp://me:hunter2@host/b.zip", "zip://a/x::ftp://host/b.zip"),
        ("file:///a", "file:///a/x"),
    ],
)
def test_urls_as_text(address, shown):
    url = locate(address) / "x"
    assert (str(url), url.name) == (shown, "x")
    assert "hunter2" not in url.without_secrets(f"{url.address} failed") + repr(url)
    assert locate(Path(address)) == Url(address)


def test_a_run_by_url_equals_a_local_one(small_config, small_data, tmp_path, capsys, caplog):
    bucket = f"memory://me:hunter2@{uuid.uuid4().hex}"
    for part in ("examples", "features"):
        fsspec.filesystem("memory").put(f"{small_data}/{part}", f"{bucket}/{part}", recursive=True)
    urls = [f"data.small.{part}={bucket}/{part}" for part in ("examples", "features")]
    assert pretrain(small_config, tmp_path / "local", "steps=2") == 0
    assert pretrain(small_config, tmp_path / "run", "steps=2", *urls) == 0
    torch.testing.assert_close(*(weights(tmp_path / n) for n in ("run", "local")), rtol=0, atol=0)
    assert pretrain(small_config, tmp_path / "run", "steps=2", *urls) == 0
    options = [f"--{part}={bucket}/{part}" for part in ("examples", "features")]
    assert main(["evaluate", str(tmp_path / "run" / "model"), *options, "--split=val"]) == 0
    assert pretrain(small_config, f"{bucket}/run") == 1

    printed = "".join(capsys.readouterr()) + caplog.text
    assert "finished already" in printed and "give a local path" in printed
    assert "hunter2" not in printed
    assert not any(
        b"hunter2" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()
    )
