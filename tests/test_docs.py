import re
import shlex
from pathlib import Path

import pytest
import torch
from classify_data import CLASS_NAMES, write_classify_dataset
from dedupe_data import write_coco
from detect_data import write_detect_dataset
from doc_examples import ROOT, read_examples
from tag_data import write_tag_dataset
from typer.main import get_command

from foveate.cli import app

PAGES = ["../README.md", *sorted(path.name for path in ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if read_examples(page)])
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tag_dataset(tmp_path / "photos", 8)
    write_coco(tmp_path, 12)
    write_detect_dataset(tmp_path / "shapes", 8)
    write_classify_dataset(tmp_path / "kinds", dict.fromkeys(CLASS_NAMES[:2], 2))
    write_classify_dataset(tmp_path / "more-kinds", {CLASS_NAMES[2]: 1})
    for example in read_examples(page):
        exec(example, {})


def test_faster_rcnn_example_trains_and_isolates_batch_items():
    torch.manual_seed(0)
    [example] = [text for text in read_examples("relation.md") if "fasterrcnn" in text]
    exec(example, namespace := {})
    detector, images = namespace["detector"], torch.rand(3, 3, 96, 96) / 4
    images[:, 0, 20:60, 30:80] = 1
    targets = [{"boxes": torch.tensor([[30.0, 20, 80, 60]]), "labels": torch.tensor([1])}] * 2
    head = detector.roi_heads.box_head
    initial_weight = head.relations[0].pairwise.linear.weight.clone()
    optimizer, losses = torch.optim.Adam(detector.parameters(), 1e-4, fused=True), []
    for _ in range(8):
        loss = detector(list(images[:2]), targets)["loss_classifier"]
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.5 * losses[0]
    assert not torch.equal(head.relations[0].pairwise.linear.weight, initial_weight)

    head.targets, head.boxes = None, [torch.rand(5, 4).cumsum(1) for _ in range(2)]
    roi_features = torch.randn(10, 256, 7, 7)
    other_image_changed, same_image_changed = roi_features.clone(), roi_features.clone()
    other_image_changed[9], same_image_changed[4] = 0, 0
    assert torch.equal(head(other_image_changed)[:4], head(roi_features)[:4])
    assert not torch.equal(head(same_image_changed)[:4], head(roi_features)[:4])


def test_links_resolve_to_files_and_headings():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in slugs, (page, file, anchor)


def test_documented_commands_parse():
    commands = get_command(app).commands
    for page in PAGES:
        text = (ROOT / "docs" / page).read_text("utf-8").replace("\\\n", " ")
        for line in re.findall(r"(?:^| -m )foveate (.*)", text, re.MULTILINE):
            name, *arguments = shlex.split(line, comments=True)
            commands[name].make_context(name, arguments)


def test_readme_quick_start_commands_run(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tag_dataset(tmp_path / "photos", 8)
    write_tag_dataset(tmp_path / "new-photos", 2, seed=1)
    train, predict = re.findall(r"^foveate (.*)", (ROOT / "README.md").read_text("utf-8"), re.M)[:2]
    assert run_cli(*shlex.split(train, comments=True), "--size", 56)[0] == 0
    assert run_cli(*shlex.split(predict))[0] == 0
    assert Path("tagger.report.html").exists() and len(list(Path("annotated").iterdir())) == 2
