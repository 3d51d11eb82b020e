import pickle

import torch

import slimcut
from slimcut.card import card_of
from slimcut.data.batches import batches_of
from slimcut.data.boxes import read_boxes
from tests.workflow.test_device import device  # noqa: F401 (a fixture)
from tests.workflow.test_many_devices import torchrun


def test_a_detector_is_cut_and_taught_on_another_device(cli, own, device, tmp_path):  # noqa: F811
    cli("prune", own / "best.pt", "--data", own, "--max-macs", "60%", "--out", tmp_path / "cut")
    tuned = cli(
        "finetune", tmp_path / "cut/model.pt", "--data", own, "--epochs", 1, "--out", tmp_path / "tuned", "--json"
    )
    assert tuned.json["stages"][0]["distilled"]
    assert {"cholesky_solve", "binary_cross_entropy_with_logits"} <= device.calls
    cli("predict", tmp_path / "tuned/model.pt", own / "images/val")


def test_two_ranks_train_one_detector(own, tmp_path):
    options = "--data", own, "--epochs", 1, "--out", tmp_path / "out"
    _, first, second = torchrun(tmp_path, "finetune", own / "best.pt", *options)
    assert first["stages"] == second["stages"] != []


def test_a_worker_process_would_make_the_same_mosaic(own):
    card, images = (
        card_of(slimcut.create_model(str(own / "best.pt"))),
        read_boxes(own / "data.yaml", "detect").dataset.train,
    )
    source = batches_of(images, card)._source.augmented(range(4, 12), card.shape)
    ours, theirs, other = source[1, 7], pickle.loads(pickle.dumps(source))[1, 7], source[1, 8]
    assert torch.equal(ours["img"], theirs["img"]) and not torch.equal(ours["img"], other["img"])
