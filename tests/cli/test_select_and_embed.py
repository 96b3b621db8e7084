import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tag_data import draw_tag_image
from tiny_runs import draw_random_image
from video_data import create_frames, write_video

import foveate
from foveate.engine.feature_extractor import FeatureExtractor
from foveate.errors import UnreadableImageError

IMAGE_TASKS = ["tag", "classify", "detect"]


@pytest.fixture
def pool(tmp_path):
    (directory := tmp_path / "pool").mkdir()
    for seed in range(6):
        draw_random_image(seed).save(directory / f"{seed}.png")
    return directory


@pytest.mark.parametrize("task", IMAGE_TASKS)
def test_embed_writes_the_embeddings_of_readable_images(task, models, pool, run_cli, tmp_path):
    (pool / "damaged.png").write_bytes(b"not an image")
    status, _, stderr = run_cli("embed", models[task], pool, "--out", tmp_path / "e.npz")
    arrays, model = np.load(tmp_path / "e.npz"), foveate.load(models[task])
    assert status == 0 and "damaged.png" in stderr
    assert arrays["images"].tolist() == [str(pool / f"{seed}.png") for seed in range(6)]
    embeddings = model.embed([Image.open(path) for path in arrays["images"]])
    np.testing.assert_allclose(arrays["embeddings"], embeddings, atol=2e-3)
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(model.embed(pool / "2.png"), embeddings[2], atol=2e-3)
    with pytest.raises(UnreadableImageError):
        model.embed(pool)


@pytest.mark.parametrize("task", IMAGE_TASKS)
def test_select_writes_prelabels_of_the_printed_images(task, models, pool, run_cli, tmp_path):
    out = tmp_path / "batch"
    status, stdout, _ = run_cli("select", models[task], pool, "--count", 4, "--json", "--out", out)
    records = [json.loads(line) for line in stdout.splitlines()]
    assert status == 0 and [list(x) for x in records] == [["image", "priority", "reason"]] * 4
    priorities = [record["priority"] for record in records]
    assert priorities == sorted(priorities, reverse=True)
    document = json.loads((out / "annotations" / "instances.json").read_text())
    image_ids = [annotation["image_id"] for annotation in document["annotations"]]
    counts = {Path(x["file_name"]).name: image_ids.count(x["id"]) for x in document["images"]}
    results = foveate.load(models[task]).predict([record["image"] for record in records])
    assert counts == {Path(x.image).name: len(x.to_prelabel().labels) for x in results}
    assert {path.name for path in out.rglob("*.png")} == counts.keys()


def test_select_skips_duplicates_and_training_images(tagger, tag_labels, pool):
    shutil.copy(pool / "0.png", pool / "0-copy.png")
    Image.open(pool / "1.png").resize((144, 96)).save(pool / "1-resized.jpg", quality=90)
    shutil.copy(tag_labels.parent / "001.png", pool / "training.png")
    Image.open(tag_labels.parent / "003.png").save(pool / "training-reencoded.jpg", quality=95)
    selection = foveate.select(tagger, pool, 100)
    assert sorted(Path(selected.image).name[0] for selected in selection) == list("012345")


def test_select_prefers_ambiguous_images(tagger, tag_test_labels, tmp_path):
    blank, disc = draw_tag_image(), draw_tag_image(disc=(60, 40))
    blends = [Image.blend(blank, disc, 0.8**x) for x in range(20)]
    errors = [abs(x.scores["disc"] - tagger.thresholds["disc"]) for x in tagger.predict(blends)]
    assert min(errors) < 0.2
    blends[np.argmin(errors)].save(tmp_path / "a.png")
    selection = foveate.select(tagger, [tag_test_labels.parent, tmp_path / "a.png"], 3)
    reasons = {Path(selected.image).name: selected.reason for selected in selection}
    assert "disc" in reasons["a.png"]


def test_only_changed_files_are_read_again(tagger, pool, empty_cache, monkeypatch):
    before = foveate.embed(tagger, pool).embeddings
    shutil.copy(pool / "5.png", pool / "0.png")
    loaded_names, load_image = [], FeatureExtractor.load_image

    def record_load(extractor, file):
        loaded_names.append(file.path.name)
        return load_image(extractor, file)

    monkeypatch.setattr(FeatureExtractor, "load_image", record_load)
    np.testing.assert_array_equal(foveate.embed(tagger, pool).embeddings, before[[5, *range(1, 6)]])
    assert loaded_names == ["0.png"]
    foveate.embed(tagger.enroll(remove=["disc"]), pool)
    assert len(loaded_names) == 7


@pytest.mark.parametrize(
    ("arguments", "subject"),
    [
        ("select dedupe pool --count 1", "dedupe"),
        ("select tag missing --count 1", "missing"),
        ("select tag pool --count 1 --format voc", "--format"),
        ("select tag pool --count 1 --out pool --overwrite", "pool"),
        ("embed tag pool --out e.txt", "e.txt"),
        ("embed tag pool --out existing.npz", "existing.npz"),
    ],
)
def test_bad_usage_is_reported(arguments, subject, models, pool, run_cli, monkeypatch):
    monkeypatch.chdir(pool.parent)
    Path("existing.npz").touch()
    command, task, *arguments = arguments.split()
    status, stdout, stderr = run_cli(command, models[task], *arguments)
    assert (status, stdout) == (2, "") and subject in stderr
    assert len(list(pool.iterdir())) == 6


@pytest.mark.parametrize("task", IMAGE_TASKS)
def test_video_is_rejected_with_a_working_remedy(task, models, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    video = write_video(tmp_path / "a.mp4", create_frames(31))
    with pytest.raises(foveate.FoveateError, match="is a video"):
        foveate.select(models[task], video, 1)
    with pytest.raises(foveate.FoveateError, match="is a video") as raised:
        foveate.embed(models[task], video)
    _, command, instruction = raised.value.remedy.split("`")
    values = {"MODEL": models[task], "VIDEO": video}
    assert run_cli(*(values.get(x, x) for x in command.split()[1:]))[0] == 0
    assert len(foveate.embed(models[task], instruction.split()[-1]).images) == 2


def test_select_skips_validation_images(train_tiny, tag_test_labels, pool):
    model = train_tiny(val=tag_test_labels)
    selection = foveate.select(model, [pool, tag_test_labels.parent], 100)
    assert {Path(selected.image).parent for selected in selection} == {pool}
