import pytest
import torch

import slimcut
from tests.test_docs import blocks
from tests.yolo.conftest import SIZE, open_in_ultralytics


def shapes(path):
    return [each.shape for each in open_in_ultralytics(path).model.parameters()]


def settings(own, **more):
    return {
        "data": str(own / "data.yaml"),
        "batch": 4,
        "nbs": 4,
        "plots": False,
        "project": str(own),
        "name": "run",
        **more,
    }


def test_the_documented_line_keeps_the_cut_widths_and_without_it_training_stops(cut_run, own):
    [line] = (
        each for block in blocks("docs/yolo.md", "python") for each in block.splitlines() if each.startswith("keep =")
    )
    model = open_in_ultralytics(cut_run[0] / "model.pt")
    with pytest.raises(KeyError, match="cut by slimcut"):
        model.train(**settings(own, epochs=1, name="refused"))
    names = {"model": model}
    exec(line, names)
    model.train(trainer=names["keep"], **settings(own, epochs=1))
    assert shapes(own / "run/weights/best.pt") == shapes(cut_run[0] / "model.pt")
    first, trained = (
        slimcut.create_model(str(each)).model[0].conv.weight
        for each in (cut_run[0] / "model.pt", own / "run/weights/best.pt")
    )
    assert 0 < (trained - first).norm() < 0.2 * first.norm()


def test_best_pt_is_within_the_budget_however_good_an_earlier_epoch_was(own):
    model, saved = open_in_ultralytics(own / "best.pt"), []
    model.add_callback("on_model_save", lambda trainer: saved.append(trainer.best.exists()))
    model.train(trainer=slimcut.yolo_trainer(model, max_macs="70%"), **settings(own, epochs=4, patience=1))
    assert saved[:3] == [False, False, True]
    best = own / "run/weights/best.pt"
    before, after = (
        slimcut.measure(slimcut.create_model(str(each)), torch.rand(1, 3, SIZE, SIZE)).macs
        for each in (own / "best.pt", best)
    )
    assert 0.65 < after / before <= 0.7
    assert not any(name.startswith("slimcut") for name in torch.serialization.get_unsafe_globals_in_checkpoint(best))
    again = open_in_ultralytics(best)
    again.train(trainer=slimcut.yolo_trainer(again), **settings(own, epochs=1, name="again"))
    assert shapes(own / "again/weights/best.pt") == shapes(best)
