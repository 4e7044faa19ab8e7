import json
import resource
from dataclasses import replace

import numpy as np
import pytest
import webdataset

from uniter.data.store import FeatureStore, Manifest, Regions, StoreWriter
from uniter.errors import UniterError

MANIFEST = Manifest(detector={"name": "random"}, feature_size=8, num_classes=3)
KEYS = ["val.2017/a.b.jpg", "b.png", "café 1.jpg", "d.jpg", "e.jpg"]


def regions(seed, count=None, manifest=MANIFEST):
    random = np.random.default_rng(seed)
    shapes = manifest.shapes(seed + 1 if count is None else count)
    arrays = {name: random.random(shape).astype(np.float16) for name, shape in shapes.items()}
    return Regions(**arrays, width=640 + seed, height=480)


@pytest.fixture
def folder(tmp_path):
    with StoreWriter(tmp_path, MANIFEST, images_per_shard=2) as writer:
        for seed, key in enumerate(KEYS):
            writer.add(key, regions(seed))
    return tmp_path


@pytest.fixture
def shard(folder):
    return folder / "0000-000001.tar"


def test_round_trip(folder):
    store = FeatureStore(folder)
    assert store.keys.to_pylist() == KEYS
    assert store.counts.tolist() == [1, 2, 3, 4, 5]
    for row in range(len(KEYS)):
        np.testing.assert_equal(vars(store[row]), vars(regions(row)))


def test_store_without_soft_labels(tmp_path):
    with StoreWriter(tmp_path, MANIFEST.model_copy(update={"num_classes": 0})) as writer:
        writer.add("a", regions(1))
    expected = replace(regions(1), soft_labels=None)
    np.testing.assert_equal(vars(FeatureStore(tmp_path)[0]), vars(expected))


def test_webdataset_reads_the_shards(folder):
    shards = sorted(map(str, folder.glob("*.tar")))
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode())
    assert [sample["json"]["key"] for sample in samples] == KEYS
    for seed, sample in enumerate(samples):
        for name in MANIFEST.shapes(0):
            np.testing.assert_array_equal(sample[f"{name}.npy"], getattr(regions(seed), name))


def test_size_is_close_to_the_fp16_payload(tmp_path):
    manifest = Manifest(detector={}, feature_size=2048, num_classes=1601)
    image = regions(0, 10, manifest)
    with StoreWriter(tmp_path, manifest) as writer:
        for n in range(100):
            writer.add(f"{n}.jpg", image)
    payload = 100 * sum(getattr(image, name).nbytes for name in manifest.shapes(0))
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.1 * payload


@pytest.mark.parametrize(
    ("suffix", "message"), [(".tar", "is cut off"), (".index.parquet", "has an unreadable index")]
)
def test_cut_off_file(shard, suffix, message):
    file = shard.with_suffix(suffix)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UniterError, match=f"{shard.name} {message}"):
        FeatureStore(shard.parent)


def test_missing_shard_and_its_remedy(shard):
    shard.unlink()
    with pytest.raises(UniterError, match=f"{shard.name} is missing"):
        FeatureStore(shard.parent)
    shard.with_suffix(".index.parquet").unlink()
    with StoreWriter(shard.parent, MANIFEST) as writer:
        for key in set(KEYS) - writer.keys:
            writer.add(key, regions(0))
    assert sorted(FeatureStore(shard.parent).keys.to_pylist()) == sorted(KEYS)


def test_flipped_bit(shard):
    content = bytearray(shard.read_bytes())
    content[content.index(regions(3).features.tobytes()) + 5] ^= 1
    shard.write_bytes(content)
    store = FeatureStore(shard.parent)
    np.testing.assert_array_equal(store[2].features, regions(2).features)
    with pytest.raises(UniterError, match=f"damaged features for the image '{KEYS[3]}'"):
        store[3]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (replace(regions(1), features=np.ones((2, 9))), r"shape \(2, 9\).*needs \(2, 8\)"),
        (replace(regions(1), soft_labels=None), "soft_labels of shape"),
        (replace(regions(1), boxes=np.full((2, 4), np.nan)), "boxes that are NaN"),
        (replace(regions(1), features=np.full((2, 8), 1e6)), "too large for float16"),
        (regions(1, count=0), "0 regions"),
        (regions(1, count=1025), "1025 regions"),
    ],
)
def test_bad_regions_are_refused(folder, bad, message):
    with pytest.raises(UniterError, match=message), StoreWriter(folder, MANIFEST) as writer:
        writer.add("new", bad)
    assert len(FeatureStore(folder)) == len(KEYS)


def test_repeated_key(folder):
    with pytest.raises(UniterError, match=KEYS[1]), StoreWriter(folder, MANIFEST) as writer:
        writer.add(KEYS[1], regions(0))


def test_not_a_store(tmp_path):
    with pytest.raises(UniterError, match="not a feature store"):
        FeatureStore(tmp_path)


def test_newer_format(folder):
    (folder / "manifest.json").write_text(json.dumps({"format_version": 2, "new": True}))
    with pytest.raises(UniterError, match=r"version 2.*Upgrade"):
        FeatureStore(folder)


def test_resuming_with_another_detector(folder):
    other = MANIFEST.model_copy(update={"detector": {"name": "other"}})
    with pytest.raises(UniterError, match=r"random.*not.*other"), StoreWriter(folder, other):
        pass


def test_writers_need_their_own_parts(tmp_path):
    with StoreWriter(tmp_path, MANIFEST) as first:
        with pytest.raises(UniterError, match="same part"), StoreWriter(tmp_path, MANIFEST):
            pass
        with StoreWriter(tmp_path, MANIFEST, part=1) as second:
            second.add("b", regions(1))
        first.add("a", regions(0))
    assert FeatureStore(tmp_path).keys.to_pylist() == ["a", "b"]


def test_resuming_after_an_interrupt_keeps_what_was_added(folder):
    with pytest.raises(KeyboardInterrupt), StoreWriter(folder, MANIFEST) as writer:
        writer.add("before", regions(5))
        raise KeyboardInterrupt
    with StoreWriter(folder, MANIFEST) as writer:
        assert writer.keys == {*KEYS, "before"}
        writer.add("after", regions(6))
    store = FeatureStore(folder)
    assert store.keys.to_pylist() == [*KEYS, "before", "after"]
    np.testing.assert_array_equal(store[5].features, regions(5).features)


def test_more_shards_than_open_files(tmp_path):
    limit = 128
    rows = np.arange(limit + 1)
    with StoreWriter(tmp_path, MANIFEST, images_per_shard=1) as writer:
        for row in rows:
            writer.add(str(row), regions(0))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    try:
        views = FeatureStore(tmp_path).views("features", rows)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    np.testing.assert_array_equal(views, [regions(0).features] * len(rows))
