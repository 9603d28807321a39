"""Stanford Cars: `car_ims/` with one list, or `cars_train/` and `cars_test/` with the devkit.

The two number their files differently, so one's lists must never be used for the other's photos.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fgvc_train.data.official.matlab import variables
from fgvc_train.data.photos import Photo, PhotoSet, Skipped, Split

_TEST_LIST = "cars_test_annos_withlabels.mat"


def recognises(root: Path) -> bool:
    return _is_one_folder(root) or (root / "devkit" / "cars_meta.mat").is_file()


def read(root: Path) -> PhotoSet:
    if not _is_one_folder(root):
        return PhotoSet.of(root, _two_folders(root))
    listed = variables(root / "cars_annos.mat")
    names = _names(listed)
    photos = (
        _photo(row["relative_im_path"], row, names, "test" if row["test"] else "train")
        for row in listed["annotations"]
    )
    return PhotoSet.of(root, photos)


def _is_one_folder(root: Path) -> bool:
    return (root / "cars_annos.mat").is_file() and (root / "car_ims").is_dir()


def _two_folders(root: Path) -> Iterator[Photo | Skipped]:
    devkit = root / "devkit"
    names = _names(variables(devkit / "cars_meta.mat"))
    lists: dict[Split, Path] = {"train": devkit / "cars_train_annos.mat"}
    if labelled := [f / _TEST_LIST for f in (root, devkit) if (f / _TEST_LIST).is_file()]:
        lists["test"] = labelled[0]
    else:
        yield Skipped("cars_test", f"Its labels, {_TEST_LIST}, are missing.")
    for split, path in lists.items():
        folder = f"cars_{split}"
        if (root / folder / folder).is_dir():  # as some mirrors nest it
            folder = f"{folder}/{folder}"
        for row in variables(path)["annotations"]:
            yield _photo(f"{folder}/{row['fname']}", row, names, split)


def _names(listed: dict[str, Any]) -> dict[int, str]:
    return dict(enumerate(listed["class_names"], 1))


def _photo(path: str, row: dict[str, Any], names: dict[int, str], split: Split) -> Photo:
    x1, y1, x2, y2 = (float(row[f"bbox_{corner}"]) for corner in ("x1", "y1", "x2", "y2"))
    label = names[int(row["class"])]
    return Photo(path=path, label=label, split=split, box=(x1 - 1, y1 - 1, x2, y2))
