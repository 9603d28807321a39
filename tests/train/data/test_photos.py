import logging
import os
import shutil
from collections import Counter

import pytest

from fgvc.bundle.probes import probe_images
from fgvc_train.data import PhotoSet, find_photos, prepare_photos
from fgvc_train.data.findings import report_photos
from fgvc_train.errors import DataError, RunError
from fgvc_train.run.folder import run_status
from tests.support import encoded, write_photos


def held_out(root, seed=0):
    return {photo.path for photo in prepare_photos(root, 0.25, seed).split("val")}


def test_class_folders_as_people_keep_them(tmp_path):
    good = ["Émeu/2020/album/a.JPG", "Émeu/b", "雀/a.png", "雀/b.png"]
    write_photos(tmp_path, *good, ".cache/x.png", "雀/._a.png")
    (tmp_path / "雀/Thumbs.db").write_bytes(b"junk")
    (tmp_path / "雀/empty.jpg").touch()
    (tmp_path / "雀/loop").symlink_to(tmp_path / "雀")
    (tmp_path / "雀/knot").symlink_to(tmp_path / "雀/knot")
    (tmp_path / "雀/to another class").symlink_to(tmp_path / "Émeu/2020")
    os.mkfifo(tmp_path / "雀/pipe.jpg")
    (tmp_path / "no photos").mkdir()
    photos = prepare_photos(tmp_path, 0.1, 0)
    assert [photo.path for photo in photos.photos] == good
    assert photos.labels == ("Émeu", "雀")
    assert {path: reason[:14] for path, reason in photos.skipped} == {
        ".cache": "It is a hidden",
        "no photos": "The folder is ",
        "雀/._a.png": "It is a hidden",
        "雀/Thumbs.db": "It is a hidden",
        "雀/loop": "It leads to a ",
        "雀/pipe.jpg": "The file canno",
        "雀/to another class": "It leads to a ",
        "雀/knot": "The file canno",
        "雀/empty.jpg": "The image is e",
    }


def test_what_was_found_is_told_before_training(tmp_path, caplog):
    write_photos(
        tmp_path, *(f"train/a/{n}" for n in range(12)), "train/b/1", "test/a/9", "test/c/1"
    )
    shutil.copy(tmp_path / "train/a/0", tmp_path / "train/b/twin")
    shutil.copy(tmp_path / "train/a/1", tmp_path / "test/a/leak")
    (tmp_path / "train/b/\x1b[2Jcut.jpg").write_bytes(encoded(probe_images(1, 99, 99)[0])[:-99])
    with caplog.at_level(logging.INFO, "fgvc_train"):
        report_photos(prepare_photos(tmp_path, 0.1, 0), balanced=False)
    for finding in (
        "13 training, 1 validation and 1 test photos",
        "2 classes: a, b.",
        "fewer than 10 training photos: b (2).",
        "--balance",
        "no test photo: b.",
        "train/a/0 (a) = train/b/twin (b)",
        "Skipped test/a/leak: It is a copy of the training photo train/a/1.",
        "Skipped test/c/1: Its class, c, has no training photos.",
        r"Skipped 'train/b/\x1b[2Jcut.jpg': The image cannot be decoded",
    ):
        assert finding in "\n".join(caplog.messages)


def test_a_class_may_be_called_train(tmp_path):
    assert find_photos(write_photos(tmp_path, "bus/1", "train/1")).labels == ("bus", "train")


def test_given_splits_are_kept_and_classes_match_by_name(tmp_path):
    write_photos(tmp_path, "Train/a/1", "Train/b/1", "valid/b/2", "test/b/3")
    photos = prepare_photos(tmp_path, 0.1, 0).photos
    assert {(p.label, p.split) for p in photos} == {
        ("a", "train"),
        ("b", "train"),
        ("b", "val"),
        ("b", "test"),
    }


def test_copies_of_training_photos_are_never_scored(tmp_path):
    write_photos(tmp_path, "train/a/1", "train/a/2", "train/b/1", "train/stray.jpg")
    for split in "val", "test":
        shutil.copytree(tmp_path / "train/a", tmp_path / split / "a")
    photos = prepare_photos(tmp_path, 0.1, 0)
    assert {photo.path[:6] for photo in photos.photos} == {"train/"}
    assert len(photos.split("val")) == 1
    assert [path for path, _ in photos.skipped] == [
        "train/stray.jpg",
        "test/a/1",
        "test/a/2",
        "val/a/1",
        "val/a/2",
    ]


def test_the_split_is_seeded_stratified_and_spares_the_test_photos(birds):
    assert held_out(birds) == held_out(birds) != held_out(birds, seed=1)
    assert list(Counter(path.rsplit("/", 1)[0] for path in held_out(birds)).values()) == [3, 3, 3]
    assert all(path.startswith("train/") for path in held_out(birds))


def test_copies_of_a_photo_stay_together_and_a_lone_photo_trains(tmp_path):
    write_photos(tmp_path, *(f"a/first/{number}" for number in range(8)), "b/only")
    shutil.copytree(tmp_path / "a/first", tmp_path / "a/second")
    names = Counter(path.rsplit("/", 1)[1] for path in held_out(tmp_path))
    assert list(names.values()) == [2, 2]
    assert "only" not in names


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["1.png", "2.png"], "DIR/CLASS/photo"),
        (["val/a/1", "test/b/1"], "no train folder"),
        (["a/1", "a/2"], "two classes"),
        (["bus/2025/1", "train/2025/1", "train/2026/1"], "could be one class"),
        (["a/1", "b/1"], "Add more photos"),
        (["train/a/1", "train/b/1", "test/B/1"], "'B' has no training photos, but 'b' has"),
    ],
)
def test_photos_that_cannot_be_trained_on_say_why(tmp_path, paths, message):
    with pytest.raises(DataError, match=message):
        prepare_photos(write_photos(tmp_path, *paths), 0.1, 0)


def test_real_cub(real_data):
    photos = find_photos(real_data / "cub30")
    assert (len(photos.labels), len(photos.split("train")), len(photos.split("test"))) == (
        30,
        900,
        819,
    )
    assert "Black footed Albatross" in photos.labels


@pytest.mark.parametrize("twin", ["house wren", "House Wren ", "House_Wren", "House Wren\u200b"])
@pytest.mark.parametrize("parent", ["", "train/"])
def test_class_folders_that_are_spelt_nearly_alike_are_refused(tmp_path, parent, twin):
    write_photos(tmp_path, *(f"{parent}{name}/{n}" for name in ("House Wren", twin) for n in "12"))
    with pytest.raises(DataError, match="is nearly"):
        prepare_photos(tmp_path, 0.1, 0)


def test_a_folder_whose_name_is_not_utf_8_is_found_again(tmp_path):
    root = write_photos(tmp_path / os.fsdecode(b"V\xf6gel 100%41"), "a/1", "a/2", "b/1")
    stored = prepare_photos(root, 0.1, 0).model_dump_json()
    assert PhotoSet.model_validate_json(stored).root == root
    with pytest.raises(RunError, match="not UTF-8"):
        run_status(root / "run", resume=False)
