"""Slimmer in a user's loop. Each thing that a cut must carry is compared with a loop that has no cut."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import slimcut
from slimcut.pruning.costs import count_params

STEPS, LAST_CUT = 40, 22
SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=1e-3)
ADAMW = partial(torch.optim.AdamW, lr=0.01, amsgrad=True)


def chain(activation=nn.ReLU):
    first = nn.Conv2d(3, 24, 3, padding=1, bias=False), nn.BatchNorm2d(24), activation()
    second = nn.Conv2d(24, 24, 3, padding=1, bias=False), nn.BatchNorm2d(24), activation()
    return nn.Sequential(*first, *second, nn.Conv2d(24, 2, 1))


def batch(step):
    images = torch.randn(8, 3, 8, 8, generator=torch.Generator().manual_seed(step))
    return images, images[:, :2].abs()


class Loop:
    def __init__(self, optimiser=SGD, model=None):
        torch.manual_seed(0)
        self.model = model or chain()
        self.optimiser = optimiser(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimiser, STEPS)
        self.ema = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(0.9))

    def slimmer(self, **options):
        options = {"steps": STEPS, "max_params": "60%", "ema": self.ema, **options}
        return slimcut.Slimmer(self.model, batch(0)[0], self.optimiser, **options)

    def step(self, number, scaler=None, parts=1, clip=None, half=False, overflow=False):
        scaler = scaler or torch.GradScaler("cpu", enabled=False)
        images, targets = batch(number)
        self.optimiser.zero_grad()
        for _ in range(parts):
            with torch.autocast("cpu", torch.float16, enabled=half):
                self.loss = F.mse_loss(self.model(images), targets) / parts  # held, with its graph, as loops do
            scaler.scale(self.loss * (torch.inf if overflow else 1)).backward()
        if clip:
            scaler.unscale_(self.optimiser)
            nn.utils.clip_grad_norm_(self.model.parameters(), clip)
        scaler.step(self.optimiser)
        scaler.update()
        self.scheduler.step()
        self.ema.update_parameters(self.model)

    def run(self, slimmer, steps=range(STEPS), **options):
        for number in steps:
            self.step(number, **options)
            slimmer.step()
        return self

    def parts(self):
        return [self.model, self.optimiser, self.scheduler, self.ema]


def weights_after(optimiser=SGD, **options):
    loop = Loop(optimiser)
    return list(loop.run(loop.slimmer(), **options).model.parameters())


@pytest.mark.parametrize("optimiser", [SGD, ADAMW, partial(torch.optim.RMSprop, lr=1e-3, centered=True)])
def test_after_a_cut_training_goes_on_as_it_would_with_those_channels_masked(optimiser):
    loop = Loop(optimiser)
    slimmer = loop.slimmer()
    loop.run(slimmer, range(LAST_CUT - 1)).step(LAST_CUT - 1)
    reference = Loop(optimiser, copy.deepcopy(loop.model))
    for new, old in zip(reference.parts(), loop.parts(), strict=True):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    assert slimmer.step()
    assert slimmer.finished
    first, second = (torch.isin(reference.model[i].running_var, loop.model[i].running_var) for i in (1, 4))
    assert not torch.cat([first, second]).all()

    def kept(model):
        a, gamma_a, beta_a, b, gamma_b, beta_b, head, bias = model.parameters()
        middle = gamma_a[first], beta_a[first], b[second][:, first], gamma_b[second], beta_b[second]
        return [a[first], *middle, head[:, second], bias]

    for number in range(LAST_CUT, LAST_CUT + 6):
        reference.model[3].weight.data[:, ~first] = 0
        reference.model[6].weight.data[:, ~second] = 0
        reference.step(number)
        loop.run(slimmer, [number])
    torch.testing.assert_close(list(loop.model.parameters()), kept(reference.model), atol=1e-4, rtol=0)
    torch.testing.assert_close(list(loop.ema.parameters()), kept(reference.ema), atol=1e-4, rtol=0)
    assert loop.optimiser.param_groups[0]["lr"] == reference.optimiser.param_groups[0]["lr"]


@pytest.mark.parametrize("optimiser", [SGD, ADAMW, partial(torch.optim.AdamW, lr=0.01, fused=True)])
def test_a_gradient_scaler_changes_nothing(optimiser):
    scaler = torch.GradScaler("cpu", init_scale=2.0**10, growth_interval=3)
    torch.testing.assert_close(weights_after(optimiser, scaler=scaler), weights_after(optimiser))


def test_accumulation_changes_nothing():
    torch.testing.assert_close(weights_after(parts=4), weights_after())


def test_clipping_under_a_scaler_neither_sees_nor_weakens_the_penalty():
    scaled = weights_after(clip=0.01, scaler=torch.GradScaler("cpu"))
    torch.testing.assert_close(scaled, weights_after(clip=0.01))
    loop = Loop()
    loop.run(loop.slimmer(), range(LAST_CUT - 1), clip=1e-9)  # so the loss moves no gamma from 1
    gammas = torch.cat([loop.model[1].weight, loop.model[4].weight])
    assert gammas.min() < 0.25
    assert ((gammas < 0.25) | (gammas > 0.98)).all()


def test_half_precision_with_skipped_steps_lands_and_learns_as_full_precision_does():
    half, full, scaler = Loop(), Loop(), torch.GradScaler("cpu", init_scale=1024)
    whole, slimmer = count_params(half.model), half.slimmer()
    for number in range(STEPS):
        half.step(number, scaler, half=True, overflow=number in (2, 9))
        with torch.autocast("cpu", torch.float16):
            slimmer.step()
    assert 0.97 * 0.6 <= count_params(half.model) / whole <= 0.6
    assert half.loss < 1.2 * full.run(full.slimmer()).loss


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Sigmoid])
def test_the_penalty_fades_channels_so_that_no_cut_is_a_cliff(activation):
    loop, images = Loop(partial(torch.optim.SGD, lr=1e-6), chain(activation)), batch(99)[0]
    slimmer, outputs, cuts = loop.slimmer(steps=200, max_params="85%"), [], []
    for number in range(111):
        loop.step(number)
        cuts.append(slimmer.step())
        outputs.append(copy.deepcopy(loop.model)(images))
    assert sum(cuts) == 1
    jumps = torch.stack(outputs).diff(dim=0).flatten(1).norm(dim=1)
    assert jumps.max() < 0.05 * (outputs[-1] - outputs[0]).norm()


def test_channels_that_matter_stay():
    model = chain()
    with torch.no_grad():  # the same gammas, but half of the channels are hardly read
        model[3].weight[:, ::2] *= 1e-3
        model[1].running_var.copy_(torch.arange(24.0))
    model[1].momentum = 0
    loop = Loop(partial(torch.optim.SGD, lr=1e-5), model)
    loop.run(loop.slimmer(protect=["3"]))
    assert set(range(1, 24, 2)) < set(model[1].running_var.tolist()) < set(range(24))


def test_frozen_layers_stay_frozen():
    model = chain()
    model[:2].requires_grad_(False)
    model[1].eval()
    before = copy.deepcopy(model)
    loop = Loop(ADAMW, model)
    loop.run(loop.slimmer(protect=["3"]))
    kept = torch.isin(before[0].weight[:, 0, 0, 0], model[0].weight[:, 0, 0, 0])
    assert 0 < kept.sum() < 24
    for name, tensor in model[:2].state_dict().items():
        assert torch.equal(tensor, before.state_dict()[name][kept] if tensor.ndim else before.state_dict()[name])
    assert [each.requires_grad for each in model.parameters()] == [False] * 3 + [True] * 5
    assert not model[1].training


def test_a_frozen_layer_keeps_its_inputs():
    model = chain()
    model[3].requires_grad_(False)
    with pytest.raises(slimcut.UnreachableBudgetError, match="frozen"):
        Loop(model=model).slimmer(protect=["3"])
    loop = Loop(model=model)
    assert loop.run(loop.slimmer()).model[3].in_channels == 24 > model[3].out_channels


@pytest.mark.parametrize("stop", [2, 8, 30])
def test_a_loop_resumes_from_its_state_dicts(stop):
    loop, again, file = Loop(ADAMW), Loop(ADAMW), io.BytesIO()
    slimmer, fresh = loop.slimmer(), again.slimmer()
    torch.save([each.state_dict() for each in (slimmer, *loop.run(slimmer, range(stop)).parts())], file)
    file.seek(0)
    for part, state in zip((fresh, *again.parts()), torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    ends = [each.run(own, range(stop, STEPS)).ema.state_dict() for each, own in ((loop, slimmer), (again, fresh))]
    torch.testing.assert_close(*ends, atol=0, rtol=0)


def test_a_compiled_model_with_factored_optimiser_state():
    loop = Loop(torch.optim.Adafactor)
    inner, whole = loop.model, count_params(loop.model)
    loop.model = torch.compile(inner, backend="eager")
    loop.run(loop.slimmer())
    assert 0.97 * 0.6 <= count_params(inner) / whole <= 0.6


def grouped():
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=4), nn.Tanh()),
        *(nn.ConvTranspose2d(32, 32, 2, groups=2), nn.ReLU(), nn.MaxPool2d(8), nn.Flatten(), nn.Linear(288, 10)),
    )


@pytest.mark.parametrize(
    "build",
    [
        partial(slimcut.create_model, "cifar-resnet20"),
        partial(torchvision.models.mobilenet_v2, num_classes=10, width_mult=0.35),
        grouped,
    ],
)
def test_real_networks_land_and_reload(build, tmp_path):
    model, images = build().train(), torch.randn(4, 3, 32, 32)
    whole, optimiser = slimcut.measure(model, images).macs, ADAMW(model.parameters())
    slimmer = slimcut.Slimmer(model, images, optimiser, steps=10, max_macs="70%")
    for _ in range(10):
        optimiser.zero_grad()
        F.cross_entropy(model(images), torch.arange(4)).backward()
        optimiser.step()
        slimmer.step()
    assert 0.97 * 0.7 <= slimcut.measure(model, images).macs / whole <= 0.7
    slimcut.save(model, tmp_path / "m.safetensors")
    small = slimcut.load(tmp_path / "m.safetensors", model=build())
    assert str(small) == str(model)
    assert torch.equal(small(images), model.eval()(images))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_params": None}, "a budget"),
        ({"max_params": "1M"}, "already within"),
        ({"max_params": "0.1%"}, "out of reach"),
        ({"steps": 3}, "at least 10"),
        ({"ema": nn.Linear(1, 1)}, "copy of the model"),
    ],
)
def test_a_mistake_is_refused_before_training(options, message):
    with pytest.raises(slimcut.SlimcutError, match=message):
        Loop().slimmer(**options)


def test_another_models_optimiser_is_refused():
    with pytest.raises(slimcut.SlimcutError, match="none of this model's"):
        slimcut.Slimmer(chain(), batch(0)[0], SGD(chain().parameters()), steps=10, max_params="50%")
