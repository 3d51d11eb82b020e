"""transformers and Lightning: their models open by name, and reopen once they are cut."""

import json

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import slimcut
from slimcut.card import card_of
from slimcut.data.pixels import fitted
from slimcut.deploy.checkpoint import serialise
from slimcut.loading import ModelOptions
from slimcut.workflow.config import DataOptions
from slimcut.workflow.inputs.matching import open_with_data
from tests.attentions import KINDS
from tests.oracles import assert_cut_is_right, assert_same_outputs, enliven

transformers, lightning = pytest.importorskip("transformers"), pytest.importorskip("lightning")
LABELS = {"id2label": dict(enumerate(["Trouser", "Hat", "Bag", "Sneaker"]))}
TOKENS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 16, "patch_size": 4}
NETWORKS = {
    "ViT": {**TOKENS, "intermediate_size": 48},
    "Dinov2": TOKENS,
    "Beit": {**TOKENS, "intermediate_size": 48, "use_relative_position_bias": True},
    "Swin": {
        "embed_dim": 16,
        "depths": [2, 1],
        "num_heads": [2, 4],
        "image_size": 16,
        "patch_size": 2,
        "window_size": 4,
    },
    "ConvNext": {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]},
    "ResNet": {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]},
}
EXAMPLE = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def network(name, head="ForImageClassification"):
    config = getattr(transformers, f"{name}Config")(**NETWORKS[name], **LABELS)
    return enliven(getattr(transformers, name + head)(config), EXAMPLE)


def published(folder, model, processor=None):
    model.save_pretrained(folder)
    (processor or transformers.ViTImageProcessor(size={"height": 16, "width": 16})).save_pretrained(folder)
    return f"hf:{folder}"


@pytest.mark.parametrize("name", NETWORKS)
def test_a_cut_model_reopens_from_its_file_and_from_save_pretrained(name, tmp_path):
    model = network(name)
    result = slimcut.prune(model, EXAMPLE, max_params="15%")
    assert len(list(result.graph.head_sets())) == len(result.graph.heads)
    assert result.graph.prunable_share > (0.7 if name == "Dinov2" else 0.9)  # its mask token never runs
    assert_cut_is_right(model, EXAMPLE, result, None, tmp_path)
    result.model.save_pretrained(tmp_path / "folder")
    again = slimcut.load(tmp_path / "folder")
    assert type(again) is type(model)
    assert again.config.id2label == LABELS["id2label"]
    assert_same_outputs(again, result.model, EXAMPLE, 1e-6)
    assert not hasattr(model.config, "slimcut")


def test_a_model_that_changes_its_own_settings_when_it_runs_reopens(tmp_path):
    config = transformers.SwinConfig(**NETWORKS["Swin"] | {"depths": [1, 2]}, **LABELS)
    model = slimcut.create_model(published(tmp_path, transformers.SwinForImageClassification(config)))
    model(EXAMPLE)  # its last windows cover the whole map, so it stops shifting them
    slimcut.save(model, tmp_path / "m.safetensors")
    assert_same_outputs(slimcut.load(tmp_path / "m.safetensors"), model, EXAMPLE)


def test_a_model_without_some_attention_and_cut_twice_reopens(tmp_path):
    images = torch.randn(64, 3, 16, 16)
    shallow = slimcut.prune(network("ViT"), EXAMPLE, max_macs="30%", data=images.split(16), cut="depth")
    assert any("attention" in name for name in shallow.blocks)
    slimcut.prune(shallow.model, EXAMPLE, ratio=0.25).model.save_pretrained(tmp_path)
    assert slimcut.load(tmp_path)(images[:5]).logits.shape == (5, 4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 32, "width": 48}}),
        ("ConvNext", {"size": {"shortest_edge": 56}, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}),
        ("Bit", {"size": {"shortest_edge": 64}, "crop_size": {"height": 56, "width": 56}}),
        (
            "DeiT",
            {"size": {"height": 64, "width": 64}, "crop_size": {"height": 56, "width": 56}, "do_normalize": False},
        ),
    ],
)
def test_its_own_preprocessing_is_taken_over(kind, settings, tmp_path):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    card = card_of(slimcut.create_model(published(tmp_path, network("ResNet"), processor)))
    picture = Image.fromarray(torch.randint(256, (6, 8, 3), dtype=torch.uint8).numpy()).resize((256, 128), 3)
    ours = (torch.tensor(fitted(picture, card)) / 255 - torch.tensor(card.mean)) / torch.tensor(card.std)
    theirs = processor(picture, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0)
    assert (ours - theirs).abs().mean() < 0.02 * theirs.std()
    assert card.classes == tuple(LABELS["id2label"].values())


@pytest.mark.parametrize(("head", "labels"), [("Model", None), ("ForImageClassification", list("abc"))])
def test_a_backbone_or_a_model_of_other_labels_gets_a_new_head(cli, folders, tmp_path, monkeypatch, head, labels):
    if labels:
        monkeypatch.setitem(LABELS, "id2label", dict(enumerate(labels)))
    name = published(tmp_path / "hub", network("ViT", head))
    given = ("--data", folders, "--max-params", "60%", "--time", 0, "--out", tmp_path / "run", "--json")
    assert cli("run", name, *given).json["after"]["accuracy"] > 0.7
    model = slimcut.load(tmp_path / "run/model.safetensors")
    assert list(model.config.id2label.values()) == ["Bag", "Sneaker", "Trouser"]
    assert model(EXAMPLE, labels=torch.tensor([0, 2])).loss > 0
    model.save_pretrained(tmp_path / "again")
    assert_same_outputs(slimcut.load(tmp_path / "again"), model, EXAMPLE)


def test_folders_named_as_its_labels_keep_those_rows_of_its_head(folders, tmp_path):
    matched = open_with_data(ModelOptions(published(tmp_path, model := network("ViT"))), DataOptions(str(folders)))
    rows = [list(LABELS["id2label"].values()).index(name) for name in card_of(matched.model).classes]
    assert not matched.new_head
    torch.testing.assert_close(matched.model(EXAMPLE).logits, model(EXAMPLE).logits[:, rows])


def test_code_that_a_file_names_is_never_loaded(tmp_path):
    published(tmp_path, network("ViT"))
    (tmp_path / "evil.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"auto_map": {"AutoConfig": "evil.C", "AutoModelForImageClassification": "evil.M"}}
    (tmp_path / "config.json").write_text(json.dumps(config | {"attn_implementation": "someone/kernel"}))
    model = slimcut.create_model(f"hf:{tmp_path}")
    assert (model.config._attn_implementation, model.use_kernels) == ("sdpa", False)
    card = card_of(model)
    card.options["config"]["attn_implementation"] = "someone/kernel"
    (tmp_path / "m.safetensors").write_bytes(serialise(model, card))
    assert slimcut.load(tmp_path / "m.safetensors").config._attn_implementation == "sdpa"
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["EvilForImageClassification"]}))
    with pytest.raises(slimcut.SlimcutError, match="no model class 'EvilFor"):
        slimcut.load(tmp_path)
    assert not (tmp_path / "ran").exists()


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = KINDS["fused"].build()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, _):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.parametrize("whole", [True, False])
def test_a_lightning_checkpoint_reopens_and_resumes(whole, tmp_path):
    images, model = torch.randn(16, 3, 8, 8), Lit()
    if whole:
        model = slimcut.prune(model, images[:2], max_params="30%").model
    else:
        model.net = slimcut.prune(model.net, images[:2], max_params="30%").model

    def fit(model, epochs, **more):
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", logger=False, default_root_dir=tmp_path)
        trainer.fit(model.train(), DataLoader(TensorDataset(images, torch.arange(16) % 5), 8), **more)
        return trainer

    path = fit(model, 1).checkpoint_callback.best_model_path
    assert_same_outputs(again := slimcut.load(path, Lit()), model, images, 1e-6)
    assert fit(again, 2, ckpt_path=path).global_step == 4


def test_a_plain_state_dict_reopens(tmp_path):
    small = slimcut.prune(KINDS["stored scale"].build(), example := torch.randn(2, 3, 8, 8), ratio=0.5).model
    torch.save(small.state_dict(), tmp_path / "weights.pt")
    assert_same_outputs(slimcut.load(tmp_path / "weights.pt", KINDS["stored scale"].build()), small, example, 1e-6)
    torch.save(dict(small.state_dict()), tmp_path / "bare.pt")
    with pytest.raises(slimcut.SlimcutError, match="do not fit the model"):
        slimcut.load(tmp_path / "bare.pt", KINDS["stored scale"].build())
