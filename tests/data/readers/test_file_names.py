"""Classes from file names."""

import pytest
from label_files import get_labels

from foveate.data.read import read_dataset
from foveate.errors import FoveateError


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        (["rolled-in_scale_1.jpg", "Cr_1.bmp", "Cr_20.bmp"], ["Cr", "Cr", "rolled-in_scale"]),
        (["pets/pug (1).jpg", "pets/pug (2).jpg", "pets/Bengal7.jpg"], ["Bengal", "pug", "pug"]),
        (
            ["train/ox.0.jpg", "train/ox.1.jpg", "val/elk.0.jpg", "test1/1.jpg"],
            ["elk val", "ox train", "ox train"],
        ),
        (["01_ox.jpg", "02_ox.jpg", "03_red elk.jpg"], ["ox", "ox", "red elk"]),
        (["a/ox_1.jpg", "a/ox_2.jpg", "b/elk_1.jpg"], ["a", "a", "b"]),
    ],
)
def test_file_names_give_classes(write_files, images, expected):
    assert get_labels(write_files(images)) == expected


def test_list_that_agrees_with_the_file_names_gives_splits(write_files):
    trainval, test = "pug_1 2 2 1\nBengal_1 1 1 1\n", "pug_2 2 2 1\n"
    files = {"list": f"#Image CLASS-ID\n{trainval}{test}", "trainval": trainval, "test": test}
    files = {f"annotations/{name}.txt": text for name, text in files.items()}
    root = write_files("images/pug_1.jpg images/pug_2.jpg images/Bengal_1.jpg", files)
    assert get_labels(root) == ["Bengal trainval", "pug test", "pug trainval"]


@pytest.mark.parametrize(
    "images",
    [
        "IMG_0001.jpg IMG_0002.jpg DSC_0002.jpg DSCF0003.jpg",
        "frame_11.jpg frame_12.jpg",
        "hall_frame_1.jpg hall_frame_2.jpg yard_frame_1.jpg",
        "cam1_001.jpg cam1_002.jpg cam2_001.jpg",
        "train_1.jpg train_2.jpg test_1.jpg",
        "beach_1.jpg party_2.jpg",
        "ox_1.jpg ox_2.jpg elk_1.jpg IMG_1.jpg IMG_2.jpg",
        "imgs/a.png masks/a_m.png",
        "train/images/a.png train/masks/a.png test/images/b.png",
        "train_images/a.png train_masks/a.png",
        "train/a.png train_masks/a.png test/b.png",
        "data/1.jpg",
        "1_left.jpg 1_right.jpg 2_left.jpg 2_right.jpg",
        "skin_images_part_1/a.jpg skin_images_part_2/b.jpg",
        "frames/a.jpg masks/a.png",
        "leaf_images/a.jpg leaf_masks/a.png",
    ],
)
def test_paths_without_classes_are_rejected(write_files, images):
    with pytest.raises(FoveateError):
        read_dataset(write_files(images))
