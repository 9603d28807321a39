"""Miniatures of the benchmark sets' official layouts, and lists in CSV."""

import numpy as np
import pytest
from scipy.io import savemat

from fgvc_train.data import find_photos, prepare_photos, reopen_photos
from fgvc_train.errors import DataError
from tests.support import build, encoded, write_photos


def write_lists(root, **lists):
    root.mkdir(parents=True, exist_ok=True)
    for name, text in lists.items():
        (root / f"{name}.txt").write_text(text)


def listed(data):
    return [(photo.path, photo.label, photo.split) for photo in find_photos(data).photos]


def test_cub(tmp_path):
    write_photos(tmp_path, "images/x/1.jpg", "images/x/2.jpg", "images/x/unlisted.jpg")
    write_lists(
        tmp_path,
        images="1 x/1.jpg\r\n2 x/2.jpg\r\n\r\n",
        classes="1 001.Least_Auklet\n2 002.Crested_Auklet\n",
        image_class_labels="2 1\n1 2\n",
        train_test_split="1 1\n2 0\n",
        bounding_boxes="1 1.0 2.0 10.0 5.0\n",
    )
    assert [(p.path, p.label, p.split, p.box) for p in find_photos(tmp_path).photos] == [
        ("images/x/1.jpg", "Crested Auklet", "train", (1, 2, 11, 7)),
        ("images/x/2.jpg", "Least Auklet", "test", None),
    ]
    write_lists(tmp_path, train_test_split="1 1\n")
    with pytest.raises(DataError, match="no entry for '2'"):
        find_photos(tmp_path)


def test_nabirds_names_only_the_classes_in_use_and_merges_none(tmp_path):
    (tmp_path / "nabirds/images").mkdir(parents=True)
    write_lists(
        tmp_path / "nabirds",
        images="0a-1 0295/0a1.jpg\n0b-2 1010/0b2.jpg\n0c-3 0300/0c3.jpg",
        classes="0 Birds\n7 Brant\n295 Brant\n300 Teal  (Male)\n1010 Teal (Male)",
        image_class_labels="0a-1 295\n0b-2 1010\n0c-3 300",
        train_test_split="0a-1 1\n0b-2 0\n0c-3 1",
    )
    assert listed(tmp_path) == [
        ("images/0295/0a1.jpg", "Brant", "train"),
        ("images/1010/0b2.jpg", "Teal (Male)", "test"),
        ("images/0300/0c3.jpg", "Teal  (Male)", "train"),
    ]


CARS = np.array(["Audi S4 Sedan 2007", "Ram C/V Cargo Van Minivan 2012"], dtype=object)


def annotations(*fields, rows):
    names = ["bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2", "class", *fields]
    return np.array([(1, 1, 9, 5, *row) for row in rows], [(name, object) for name in names])


def test_cars_in_one_folder(tmp_path):
    (tmp_path / "car_ims").mkdir()
    rows = [(np.uint8(2), "car_ims/000001.jpg", 0), (np.uint8(1), "car_ims/000002.jpg", 1)]
    listing = annotations("relative_im_path", "test", rows=rows)
    savemat(tmp_path / "cars_annos.mat", {"annotations": listing, "class_names": CARS})
    assert listed(tmp_path) == [
        ("car_ims/000001.jpg", CARS[1], "train"),
        ("car_ims/000002.jpg", CARS[0], "test"),
    ]
    assert find_photos(tmp_path).photos[0].box == (0, 0, 9, 5)
    (tmp_path / "cars_annos.mat").write_bytes((tmp_path / "cars_annos.mat").read_bytes()[:200])
    with pytest.raises(DataError, match=r"cars_annos\.mat is damaged"):
        find_photos(tmp_path)


def test_cars_in_two_folders_ignore_the_other_layouts_list(tmp_path):
    for folder in "devkit", "cars_train/cars_train", "cars_test":
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "cars_annos.mat").touch()
    listing = {"annotations": annotations("fname", rows=[(2, "00001.jpg"), (1, "00002.jpg")])}
    savemat(tmp_path / "devkit/cars_meta.mat", {"class_names": CARS})
    savemat(tmp_path / "devkit/cars_train_annos.mat", listing)
    assert listed(tmp_path)[0] == ("cars_train/cars_train/00001.jpg", CARS[1], "train")
    assert "are missing" in find_photos(tmp_path).skipped[0].reason
    savemat(tmp_path / "cars_test_annos_withlabels.mat", listing)
    assert listed(tmp_path)[3] == ("cars_test/00002.jpg", CARS[0], "test")


def test_dogs(tmp_path):
    (tmp_path / "Images").mkdir()
    files = "n02085620-Chihuahua/1.jpg", "n02089078-black-and-tan_coonhound/2.jpg"
    for split in "train", "test":
        column = np.array([[file] for file in files], dtype=object)
        savemat(tmp_path / f"{split}_list.mat", {"file_list": column, "labels": [[1], [2]]})
    assert listed(tmp_path)[1:3] == [
        (f"Images/{files[1]}", "black-and-tan coonhound", "train"),
        (f"Images/{files[0]}", "Chihuahua", "test"),
    ]


def test_aircraft_lose_their_banner(tmp_path):
    root = tmp_path / "fgvc-aircraft-2013b/data"
    write_lists(
        root,
        variants="BAE 146-200\nF/A-18\n",
        images_variant_trainval="0787226 BAE 146-200\n0000002 F/A-18\n",
        images_variant_test="1000003 F/A-18\n",
    )
    pixels = np.zeros((60, 80, 3), np.uint8)
    pixels[-20:] = 255
    (root / "images").mkdir()
    (root / "images/0787226.jpg").write_bytes(encoded(pixels))
    assert listed(tmp_path) == [
        ("images/0787226.jpg", "BAE 146-200", "train"),
        ("images/0000002.jpg", "F/A-18", "train"),
        ("images/1000003.jpg", "F/A-18", "test"),
    ]
    photos = find_photos(tmp_path)
    np.testing.assert_array_equal(photos.source(photos.photos[0]), pixels[:40])


PATHS = "x/1.png", "x/2.png", "y/é.png", "y/4.png", "z.png"
CLEAN = (
    "path,label,split\nx/1.png,007,train\nx/2.png,007,train\ny/é.png,Ré,train\n"
    "y/4.png,Ré,train\nz.png,Ré,test\n"
)


def prepared(root, content):
    (root / "list.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return prepare_photos(root / "list.csv", 0.1, 0)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(",", ";").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n,,\r\n\r\n"),
        'Birds; "2026, label, all\n\n' + CLEAN,
        "Birds;;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("path,label,split", '"Path", LABEL ,Split').replace("train", "Training"),
        CLEAN.replace("/", "\\").replace("Ré,test", "Re\u0301 ,TEST"),
        "path,label,split\n" + "\n".join(CLEAN.splitlines()[:0:-1]),
        "".join(f"note,{line},\n" for line in CLEAN.splitlines()),
        CLEAN + "x/1.png,007,train\nunlabelled.png,,\ngone.png,Ré,train",
    ],
)
def test_a_list_as_a_spreadsheet_saves_it_gives_the_same_photos(tmp_path, content):
    clean = prepared(write_photos(tmp_path, *PATHS), CLEAN)
    assert (clean.labels, len(clean.photos), len(clean.split("val"))) == (("007", "Ré"), 5, 2)
    assert prepared(tmp_path, content).photos == clean.photos


def test_a_list_equals_its_class_folders_and_may_point_anywhere(tmp_path):
    root = write_photos(tmp_path / "photos", *PATHS[:4])
    rows = "path,label\n" + "".join(f"{root / path},{path[0]}\n" for path in PATHS[:4])
    folders = prepare_photos(root, 0.1, 0)
    assert prepared(root, rows).photos == folders.photos
    (tmp_path / "lists").mkdir()
    elsewhere = prepared(tmp_path / "lists", rows)
    assert list(map(elsewhere.source, elsewhere.photos)) == list(
        map(folders.source, folders.photos)
    )


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (CLEAN.replace("label", "class"), "line 1: the header lacks or repeats label"),
        (CLEAN.partition("\n")[2], "the header lacks"),
        (CLEAN.encode("cp1252"), "line 4: the text is not UTF-8"),
        (
            CLEAN.replace("Ré,test", "ré,test"),
            "line 6: the label 'ré' is nearly the same as 'Ré' on line 4",
        ),
        ("Title\n" + CLEAN.replace("Ré,test", "Ré,"), "line 7: the split is ''"),
        (CLEAN + "z.png,Wren, House,test", "line 7: there are more cells"),
        pytest.param('{"a":' + "1" * 200_000, "line 1: this is not CSV", id="json"),
        (CLEAN + ",Ré,test", "line 7: the path is empty"),
        (CLEAN.replace(".png", ".jpg"), "has 0 with readable photos"),
    ],
)
def test_an_ambiguous_list_is_refused_with_its_cause(tmp_path, content, complaint):
    with pytest.raises(DataError, match=complaint):
        prepared(write_photos(tmp_path, *PATHS), content)


def test_a_list_with_a_photo_in_two_splits_reopens_but_not_with_a_changed_split(tmp_path):
    content, cache = CLEAN + "x/1.png,007,test\n", build("dcl").config.cache
    before = prepared(write_photos(tmp_path, *PATHS), content)
    file = (tmp_path / "list.csv").rename(tmp_path / "parts.csv")
    assert reopen_photos(file, before, cache).photos == before.photos
    file.write_text(content.replace("Ré,train", "Ré,val"))
    with pytest.raises(DataError, match="Gone or changed: y/"):
        reopen_photos(file, before, cache)
