"""Part boxes, from CUB's keypoints and from the user's `parts.csv`."""

import pytest
from PIL import Image

from fgvc_train.data import find_photos, prepare_photos
from fgvc_train.data.official.cub import part_boxes
from fgvc_train.errors import DataError

HEADER = "path,part,x1,y1,x2,y2\n"
PLAIN = HEADER + "Wren/0.png,head,10,5,30.5,25\nWren/0.png,tail,1,2,9,8\nRé/1.png,tail,4,4,20,30\n"
MARKED = {
    "Wren/0.png": {"head": (10, 5, 30.5, 25), "tail": (1, 2, 9, 8)},
    "Ré/1.png": {"tail": (4, 4, 20, 30)},
}


@pytest.fixture
def folders(tmp_path):
    for shade, label in enumerate(["Wren", "Ré"]):
        (tmp_path / label).mkdir()
        for number in range(3):
            Image.new("RGB", (60, 40), (shade, number, 0)).save(tmp_path / label / f"{number}.png")
    return tmp_path


def marked(photos):
    return {photo.path: photo.parts for photo in photos.photos if photo.parts}


def read_csv(root, content):
    (root / "parts.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return find_photos(root)


def read_cub(root, locations):
    (root / "images").mkdir(exist_ok=True)
    (root / "parts").mkdir(exist_ok=True)
    for name, text in {
        "images.txt": "1 a.jpg",
        "classes.txt": "1 001.Wren",
        "image_class_labels.txt": "1 1",
        "train_test_split.txt": "1 1",
        "bounding_boxes.txt": "1 0 0 200 100",
        # Not CUB's numbers: only the names count.
        "parts/parts.txt": "1 left eye\n2 tail\n3 beak\n4 right wing\n5 crown",
        "parts/part_locs.txt": locations,
    }.items():
        (root / name).write_text(text)
    return find_photos(root).photos[0].parts


def test_keypoints_are_grouped_by_name_and_a_hidden_one_changes_nothing(tmp_path):
    visible = "1 1 100 50 1\n1 3 140 50 1\n1 2 20 40 1\n1 4 120 90 1\n"
    # The head is 40 wide and gains 6 a side; its height rises to 15 % of the bird's 200.
    expected = {"head": (94, 35, 146, 65), "body": (5, 25, 135, 105)}
    assert read_cub(tmp_path, visible) == expected
    assert read_cub(tmp_path, visible + "1 5 0.0 0.0 0\n") == expected
    assert read_cub(tmp_path, visible + "1 5 0.0 0.0 1\n") != expected


def test_a_part_needs_two_points_but_no_bird_box():
    points = {"beak": (0, 0), "crown": (10, 0), "tail": (200, 0)}
    assert part_boxes(points, None) == {"head": (-10, -15, 20, 15)}


def test_damaged_keypoints_are_a_data_error(tmp_path):
    with pytest.raises(DataError, match="Unpack it again"):
        read_cub(tmp_path, "1 1 100")


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        PLAIN.replace(",", ";").replace("30.5", "30,5"),
        "sep=;\n" + PLAIN.replace(",", ";"),
        "\n,,,,,\n" + PLAIN.replace("\n", "\r\n,,,,,\r\n\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.upper(),
        PLAIN.replace("/", "\\"),
        PLAIN.replace(",", ", ").replace("Wren/0.png", '"./Wren/0.png"'),
        PLAIN.replace("é", "e\u0301"),
        "".join(f"note,{line},,\n" for line in PLAIN.splitlines()),
        PLAIN + "Wren/1.png,head,,,,\n",
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_parts(folders, content):
    photos = read_csv(folders, content)
    assert marked(photos) == MARKED
    assert photos.parts == ("head", "tail")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "line 1: the header lacks"),
        ("path,part,x,y,w,h\n", "line 1: the header lacks or repeats x1, y1, x2, y2"),
        (HEADER, "lists no box"),
        (PLAIN.encode("cp1252"), "line 4: the text is not UTF-8"),
        (PLAIN + "\nWren/9.png,head,1,1,9,9", "line 6: there is no photo 'Wren/9.png'"),
        (PLAIN + "Wren/0.png,Head,1,1,9,9", "line 5: Wren/0.png already has a box for 'head'"),
        (HEADER + "Wren/0.png,,1,1,9,9", "line 2: the part has no name"),
        (HEADER + "Wren/0.png,head,1,1,9", "line 2: y2 is ''"),
        (HEADER + "Wren/0.png,head,1,1,inf,9", "line 2: x2 is 'inf'"),
        (HEADER + 'Wren/0.png,head,1,1,"1,200",9', "line 2: x2 is '1,200'"),
        (HEADER + "Wren/0.png,head,1,5,1,9,9", "line 2: there are more cells"),
        (HEADER + "Wren/0.png,head,20,20,9,9", "line 2: the box .* not sizes or fractions"),
        (HEADER + "Wren/0.png,head,0.1,0.1,0.9,0.9", "line 2: the box .* not sizes or fractions"),
        (HEADER + '"Wren/0.png,head,1,1,9,9\nmore', "line 2: this is not CSV"),
        (HEADER + "".join(f"Wren/0.png,{p},1,1,9,9\n" for p in "abcde"), "line 6: .* at most 4"),
    ],
)
def test_a_faulty_file_is_refused_with_its_line_and_cause(folders, content, complaint):
    with pytest.raises(DataError, match=complaint):
        read_csv(folders, content)


def test_photos_whose_names_differ_only_in_case_are_not_confused(folders):
    (folders / "Wren/0.PNG").touch()
    assert list(marked(read_csv(folders, HEADER + "Wren/0.PNG,head,1,1,9,9"))) == ["Wren/0.PNG"]
    with pytest.raises(DataError, match=r"line 2: .* could be"):
        read_csv(folders, HEADER + "wren/0.png,head,1,1,9,9")


def test_boxes_are_clipped_to_the_photo_and_one_outside_it_is_reported(folders):
    read_csv(folders, HEADER + "Wren/0.png,head,-5,10,70,50\nWren/0.png,tail,61,1,90,9")
    photos = prepare_photos(folders, 0.3, 0)
    assert marked(photos) == {"Wren/0.png": {"head": (0, 10, 60, 40)}}
    assert photos.skipped == (
        ("Wren/0.png", "Its box for 'tail' lies outside the photo. Only the box is skipped."),
    )


@pytest.mark.parametrize("first", ["Wren/0.png", "Wren/2.png"])
def test_a_list_of_some_photos_takes_only_their_boxes(folders, first):
    (folders / "parts.csv").write_text(PLAIN)
    (folders / "test.csv").write_text(f"path,label\n{first},Wren\nRé/0.png,Ré\n")
    expected = {path: parts for path, parts in MARKED.items() if path == first}
    assert marked(find_photos(folders / "test.csv")) == expected
