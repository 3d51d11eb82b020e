"""Torch-Pruning on a trained model with no training: the best of three criteria, with BatchNorm recalibration.

python -m benchmarks.rival MODEL DATA macs|params SHARE_LEFT [--weights FILE] [--image-size N] [--seed N]

Each criterion is tried with global and with per-layer ranking, and under LayerNorm also with the trunk left whole.
The one that does best in a short trial on held-out training images is recalibrated in full and scored.
"""

import argparse
import copy
from pathlib import Path

import timm
import torch
import torch_pruning
from torch import nn

from slimcut.card import card_of, example_for
from slimcut.data.batches import batches_of
from slimcut.graph.state import has_layer_norms, modes
from slimcut.loading import ModelOptions
from slimcut.models.cifar_resnet import CifarResNet
from slimcut.models.heads import find_heads
from slimcut.pruning.costs import count_params, macs_on
from slimcut.tasks.evaluation import evaluate
from slimcut.workflow.config import DataOptions
from slimcut.workflow.inputs.matching import open_with_data

CRITERIA = {
    "BN scale": torch_pruning.importance.BNScaleImportance,
    "group magnitude": torch_pruning.importance.GroupMagnitudeImportance,
    "Taylor": torch_pruning.importance.GroupTaylorImportance,
}
BATCH, CALIBRATION, GRADIENTS, TRIAL = 32, 1024, 256, 128


class Contest:
    def __init__(self, name: str, weights: Path | None, data: str, size: int | None = None, seed: int = 0) -> None:
        options = ModelOptions(
            name, pretrained=weights is None and not Path(name).is_file(), weights=weights, image_size=size
        )
        matched = open_with_data(options, DataOptions(data))
        assert not matched.new_head, "the model has no head for these classes"
        self.model, dataset = matched.model, matched.dataset
        card = card_of(self.model)
        self.example = example_for(card)[:1]
        torch.manual_seed(seed)
        training, held_out = dataset.for_training()
        self.calibration, self.held_out = (
            list(batches_of(images.subset(torch.randperm(len(images))[:count]), card).shuffled(BATCH))
            for images, count in ((training, CALIBRATION), (held_out, TRIAL))
        )
        self.reported = batches_of(dataset.reported[1], card)
        self.task = matched.task.fitted(batches_of(training.subset(training.draw(CALIBRATION)), card))
        self.ignored = find_heads(self.model, self.example)
        if isinstance(self.model, CifarResNet):  # it cannot cut through the zero-padded shortcuts
            self.ignored += ["conv1", *(name for name, _ in self.model.named_modules() if name.endswith("conv2"))]
        if card.detector:  # it crashes unless the layer whose output a C2f splits is left whole
            self.ignored += [f"{name}.cv1.conv" for name, each in self.model.named_modules() if hasattr(each, "c")]
            self.ignored += [
                name
                for name, each in self.model.named_modules()
                if isinstance(each, nn.Conv2d) and each.bias is not None
            ]
        for images, labels in batches_of(training.subset(training.draw(GRADIENTS)), card).shuffled(8):
            self.loss(self.model, images, labels).backward()

    def loss(self, model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with modes(model, train=bool(card_of(model).detector)):
            return self.task.loss(self.task.read(model(images), images, None), labels)

    def cut(self, criterion: str, ratio: float, scope: str, round_to: int | None) -> nn.Module:
        model = copy.deepcopy(self.model)
        attentions = [each for each in model.modules() if isinstance(each, timm.layers.Attention)]
        trunk = [name for name, _ in model.named_modules() if name.endswith(".fc2") and "inner" in scope]
        for new, old in zip(model.parameters(), self.model.parameters(), strict=True):
            new.grad = None if old.grad is None else old.grad.clone()
        torch_pruning.pruner.BasePruner(
            model,
            self.example if attentions else self.example[..., :64, :64],
            CRITERIA[criterion](),
            global_pruning=scope.startswith("global"),
            pruning_ratio=ratio,
            max_pruning_ratio=0.95,
            round_to=round_to,
            ignored_layers=[model.get_submodule(name) for name in (*self.ignored, *trunk)],
            num_heads={each.qkv: each.num_heads for each in attentions},
        ).step()
        for each in attentions:
            each.attn_dim = each.proj.in_features
            each.head_dim = each.attn_dim // each.num_heads
        return model

    def share(self, model: nn.Module, metric: str) -> float:
        size = count_params if metric == "params" else lambda each: macs_on(each, self.example)
        return size(model) / size(self.model)

    def cuts_around(
        self, criterion: str, scope: str, metric: str, left: float, round_to: int | None = None
    ) -> tuple[nn.Module, nn.Module]:
        """The nearest cut at or above the budget, which favours its accuracy, and under it, which favours its speed."""
        low, high, above, under = 0.0, 0.9, self.model, self.model
        for _ in range(8):
            model = self.cut(criterion, (low + high) / 2, scope, round_to)
            if self.share(model, metric) >= left:
                low, above = (low + high) / 2, model
            else:
                high, under = (low + high) / 2, model
        return above, under

    def recalibrated(self, model: nn.Module, count: int) -> nn.Module:
        model = copy.deepcopy(model).to(memory_format=torch.channels_last)
        torch.optim.swa_utils.update_bn(self.calibration[: count // BATCH], model)
        return model.eval()

    def trial_loss(self, model: nn.Module) -> float:
        model = self.recalibrated(model, TRIAL)
        with torch.no_grad():
            return sum(self.loss(model, images, labels).item() for images, labels in self.held_out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("metric", choices=("macs", "params"))
    parser.add_argument("left", type=float)
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    contest = Contest(given.model, given.weights, given.data, given.image_size, given.seed)
    plain = not has_layer_norms(contest.model)
    scopes = ("global", "layer", *(() if plain else ("global, inner", "layer, inner")))
    cuts = {
        f"{criterion}, {scope}": contest.cuts_around(criterion, scope, given.metric, given.left)[0]
        for criterion in list(CRITERIA)[not plain :]
        for scope in scopes
    }
    best = min(cuts, key=lambda name: contest.trial_loss(cuts[name]))
    score = evaluate(contest.task, contest.recalibrated(cuts[best], CALIBRATION), contest.reported).score
    print(f"{given.model}, {contest.share(cuts[best], given.metric):.1%} of {given.metric}, {best}: {score:.2%}")
