import os
import shutil

import numpy as np
import pytest
import torch

from fgvc.images import decode
from fgvc_train.data import cache, prepare_photos, store
from fgvc_train.data.feed import Draw, Feed
from fgvc_train.engine.device import choose_device
from fgvc_train.errors import SettingsError
from tests.support import build, write_photos


@pytest.fixture
def feed(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_SPARE_BYTES", 0)
    monkeypatch.setenv("FGVC_CACHE", str(tmp_path / "cache"))
    paths = [f"class {label}/{number}.png" for label in range(4) for number in range(2)]
    root = write_photos(tmp_path / "photos", *paths, size=(400, 300))
    config = build("baseline", size=32).config
    photos = prepare_photos(root, 0.5, 0, config.cache)
    return Feed(photos, config, torch.nn.Identity(), choose_device("cpu"))


def views(feed):
    return [*feed.augmented([Draw(range(4), (0,))]), *feed.plain("train"), *feed.plain("val")]


def test_a_large_photo_is_decoded_only_once(feed, monkeypatch):
    expected = views(feed)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "decode", None)
        assert prepare_photos(feed.photos.root, 0.5, 0, feed.config.cache) == feed.photos
    shutil.rmtree(feed.photos.root)
    torch.testing.assert_close(views(feed), expected, atol=0, rtol=0)


def test_views_are_the_same_with_a_damaged_cache_or_none(feed, tmp_path):
    expected = views(feed)
    assert (tmp_path / "cache/photos").stat().st_mode & 0o077 == 0
    for entry in filter(lambda path: path.is_file(), (tmp_path / "cache").rglob("*")):
        entry.write_bytes(entry.read_bytes()[:-9])
    torch.testing.assert_close(views(feed), expected, atol=0, rtol=0)
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()  # Nothing can be written below a file.
    torch.testing.assert_close(views(feed), expected, atol=0, rtol=0)


def test_validation_is_exactly_as_served_and_training_nearly(feed):
    frame = feed.config.preprocessing.frame
    for split, most_error in ("val", 0), ("val", 0), ("train", 8):
        (batch,) = feed.plain(split)
        served = [decode(feed.photos.source(p), frame).pixels for p in feed.photos.split(split)]
        assert np.abs(batch.images.numpy() - np.array(served, float)).mean() <= most_error
        centres = batch.transforms @ torch.tensor([200.0, 150, 1])
        torch.testing.assert_close(centres, torch.full((4, 2), 0.5))


def test_it_leaves_room_on_the_disk_and_says_so_once(feed, tmp_path, monkeypatch, caplog):
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr(store, "_SPARE_BYTES", 10**18)
    views(feed)
    assert not list((tmp_path / "cache/photos").iterdir())
    assert caplog.text.count("cannot take more") == 1


def test_it_keeps_to_its_size_and_drops_only_its_own_oldest(feed, tmp_path, monkeypatch, caplog):
    def entries():
        return {path for path in folder.glob("*/*/*") if path != theirs}

    def next_run(root, size):
        store.store_at.cache_clear()
        monkeypatch.setenv("FGVC_CACHE_GB", str(size / 10**9))
        prepare_photos(root, 0.5, 0, feed.config.cache)
        assert sum(path.stat().st_size for path in entries()) <= size

    folder = tmp_path / "cache/photos"
    (theirs := folder / "2020/07/holiday.jpg").parent.mkdir(parents=True)
    theirs.write_bytes(bytes(99))
    earlier = sorted(entries())
    for age, path in enumerate([theirs, *earlier]):
        os.utime(path, (age, age))
    size = sum(path.stat().st_size for path in earlier)
    others = write_photos(tmp_path / "others", "a/1", "a/2", "b/1", "b/2", size=(399, 299))
    next_run(others, size)
    assert len(entries() - set(earlier)) == 4
    kept = [path.exists() for path in earlier]
    assert kept == sorted(kept)
    assert kept[-1]
    assert not caplog.text

    for path in entries():
        os.utime(path, (9, 9))
    next_run(feed.photos.root, size // 2)
    assert caplog.text.count("FGVC_CACHE_GB") == 1
    for path in entries():
        os.utime(path, (9, 9))
    next_run(others, 0)
    assert theirs.exists()
    with pytest.raises(SettingsError, match="FGVC_CACHE_GB"):
        next_run(others, -1)
