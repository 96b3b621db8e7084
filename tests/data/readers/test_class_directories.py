"""Classes and splits from directory names."""

import pytest
from label_files import get_labels
from tiny_runs import draw_random_image

from foveate.data.read import read_dataset
from foveate.errors import FoveateError


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ("cat/1.jpg dog/old/1.PNG loose.jpg", ["cat", "dog"]),
        ("cat/1.jpg", ["cat"]),
        ("archive/cat/1.jpg archive/dog/1.jpg", ["cat", "dog"]),
        ("bus/1.jpg train/1.jpg", ["bus", "train"]),
        ("train/cat/1.jpg valid/dog/1.jpg test/1.jpg", ["cat train", "dog valid"]),
        ("cat/test/1.jpg cat/train/1.jpg dog/train/1.jpg", ["cat test", "cat train", "dog train"]),
        ("seg_test/cat/1.jpg seg_train/cat/1.jpg", ["cat test", "cat train"]),
        ("test_tube/1.jpg toy_train/1.jpg", ["test_tube", "toy_train"]),
    ],
)
def test_directories_give_classes_and_splits(write_files, images, expected):
    samples = read_dataset(write_files(images)).samples
    assert [" ".join([*sample.tags, *sample.splits]) for sample in samples] == expected


def expand_templates(*directories):
    """Return one image in a nut and a bolt directory for each template."""
    return [
        f"{template.format(name)}/{name}.jpg"
        for template in directories
        for name in ("nut", "bolt")
    ]


@pytest.mark.parametrize(
    "images",
    [
        expand_templates("train/train/{}", "test/{}"),
        expand_templates("parts/train/images/{}", "parts/test/images/{}", "parts/test/masks/{}"),
        expand_templates("train/{}/images", "test/{}/images", "train/{}/masks"),
        expand_templates("images/train/{}", "images/test/{}", "labels/train/{}"),
        [
            *expand_templates("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
            "seg_pred/seg_pred/1.jpg",
        ],
        [*expand_templates("Train Set/{}", "TestSet/{}"), "single_prediction/1.jpg"],
        expand_templates("mask_train/{}", "mask_test/{}"),
        expand_templates("train/export_a/{}", "test/export_b/{}"),
        expand_templates("x/train/{}", "x/test/{}", "x/x/train/{}", "x/x/test/{}"),
        expand_templates("{}/images/train", "{}/images/test"),
        expand_templates("site1/train/{}", "site2/test/{}"),
        [*expand_templates("v2/train/{}", "v2/test/{}"), "v2/preview.jpg", "v2/val/val/1.jpg"],
        [
            *expand_templates("train/{}", "test/{}"),
            "val/unknown/1.jpg",
            "runs/classify/train/plot.png",
        ],
    ],
)
def test_structural_directories_around_splits(write_files, images):
    assert get_labels(write_files(images)) == ["bolt test", "bolt train", "nut test", "nut train"]


@pytest.mark.parametrize(
    "images",
    [
        expand_templates("images/{}", "depth/{}"),
        expand_templates("archive (1)/Parts/Parts/{}"),
        expand_templates("{}", "parts/{}"),
        expand_templates("{}/images", "{}/masks"),
        [*expand_templates("{}"), "unlabeled/1.jpg", "images/logo.png", "nut/nut_mask.png"],
        ["site1/nut/1.jpg", "site2/bolt/1.jpg"],
        ["Camera A/nut/1.jpg", "2024-05-01/bolt/1.jpg"],
        ["nut/site1/1.jpg", "bolt/site1/1.jpg"],
        ["batch1/nut/1.jpg", "batch2/bolt/1.jpg"],
    ],
)
def test_structural_directories_without_splits(write_files, images):
    assert get_labels(write_files(images)) == ["bolt", "nut"]


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ("mask/1.jpg no_mask/1.jpg", ["mask", "no_mask"]),
        ("face/1.jpg mask/1.jpg", ["face", "mask"]),
        ("gloves/1.jpg hats/1.jpg masks/1.jpg", ["gloves", "hats", "masks"]),
        ("drawings/1.jpg photos/1.jpg", ["drawings", "photos"]),
        ("drawings/train/1.jpg photos/train/1.jpg", ["drawings train", "photos train"]),
        (
            "train/bus/1.jpg train/train/1.jpg val/train/1.jpg",
            ["bus train", "train train", "train val"],
        ),
    ],
)
def test_classes_with_structural_names_are_kept(write_files, images, expected):
    assert get_labels(write_files(images)) == expected


def test_subdirectories_shared_by_all_classes_are_reported(write_files):
    dataset = read_dataset(write_files(expand_templates("north/{}", "south/{}")))
    assert dataset.classes == ("north", "south")
    assert any("bolt, nut" in diagnostic for diagnostic in dataset.diagnostics)


def test_split_lists_apply_to_class_directories(write_files):
    files = {"meta/train.txt": "nut/1\nbolt/2", "meta/test.txt": "nut/2", "meta/labels.txt": "nut"}
    root = write_files("images/nut/1.jpg images/nut/2.jpg images/bolt/2.jpg", files)
    assert get_labels(root) == ["bolt train", "nut test", "nut train"]


@pytest.mark.parametrize(
    "files",
    [
        {"monday/a1.txt": "nut at the left"},
        {"monday/a1.jpg.json": '{"objects": []}'},
        {"gt/gt_a1.txt": "1,2,3,4,text"},
        {"monday/a1.mat": b"\0\1"},
        {"export.jsonl": '{"source-ref": "monday/a1.jpg", "kind": 1}'},
        {"imagelabels.mat": b"\0\1"},
        {"annotations/all.xml": "<dataset/>"},
        {"monday/metadata.parquet": b"PAR1"},
        {"monday/a1.bbox": "nut 1 2 3 4"},
        {"train_bbx_gt.txt": "monday/a1.jpg\n1\n4 3 12 14 0 0\n"},
        {"train.txt": "monday/a1.jpg nut\ntuesday/b1.jpg bolt"},
        {"annotations.db": b"SQLite format 3"},
        {"train.txt": "monday/a1.jpg 0\ntuesday/b1.jpg 0"},
    ],
)
def test_unknown_label_files_are_rejected_by_name(write_files, files):
    with pytest.raises(FoveateError) as error:
        read_dataset(write_files("monday/a1.jpg tuesday/b1.jpg", files))
    assert next(iter(files)) in str(error.value)


def test_files_that_label_no_image_are_ignored(write_files):
    files = {"README.txt": "See a1.jpg", "label_map.json": '{"0": "nut"}', "nut/a1.xmp": "<x/>"}
    files |= {"sources.txt": "nut/a1.jpg CC-BY", "files.txt": "nut/a1.jpg\nbolt/b1.jpg"}
    files["credits.csv"] = "file,photographer\nnut/a1.jpg,Ann\nbolt/b1.jpg,Bo"
    files["list.txt"] = "nut/a1.jpg nut\nbolt/b1.jpg bolt"
    files |= {"model/config.json": '{"support": ["a1.jpg"]}', "model/weights.safetensors": b""}
    assert get_labels(write_files("nut/a1.jpg bolt/b1.jpg", files)) == ["bolt", "nut"]


def test_numbered_photos_of_masks_are_a_class(tmp_path):
    for seed, name in enumerate(("helmets", "masks")):
        (tmp_path / name).mkdir()
        draw_random_image(seed).save(tmp_path / name / "1.jpg")
    assert get_labels(tmp_path) == ["helmets", "masks"]
