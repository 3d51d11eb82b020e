"""What `--out` may replace, and who may write there."""

import shutil
from pathlib import Path

import onnx
import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors.torch import save_file

from slimcut.workflow.commands import run
from slimcut.workflow.stages import conclude
from tests.conftest import SMALL, fail_after
from tests.workflow.test_commands import FACTORY

THEIRS = {
    "config.json": lambda path: path.write_text('{"architectures": ["ResNet"]}'),
    "result.json": lambda path: path.write_text("[1]"),
    "model.safetensors": lambda path: save_file({"a": torch.ones(1)}, path),
    "model.onnx": lambda path: onnx.save(onnx.ModelProto(producer_name="other"), path),
    "report.html": lambda path: path.write_text("<h1>Mine</h1>"),
    "classes.csv": lambda path: path.write_text("id,name"),
    "plots/curves.png": lambda path: Image.new("L", (2, 2)).save(path),
}


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "out")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", THEIRS)
def test_someone_elses_file_is_not_replaced_even_on_request(cli, folders, out, name):
    THEIRS[name](out / name)
    before = files_in(out)
    message = cli("prune", SMALL, "--data", folders, "--ratio", 0.5, "--out", out, "--overwrite", status=2).stderr
    assert f"{name} was not written by slimcut" in message
    assert files_in(out) == before


def test_nor_by_export_or_report(cli, out):
    for name in ("model.onnx", "report.html"):
        THEIRS[name](out / name)
    before = files_in(out)
    cli("export", out / "model.safetensors", "--out", out, "--overwrite", status=2)
    cli("report", out, status=2)
    assert files_in(out) == before


def test_no_command_writes_where_another_is_working(cli, folders, trained_file, out):
    before = files_in(out)
    with FileLock(out / "resume" / "run.lock"):
        for command in (
            ("prune", SMALL, "--data", folders, "--ratio", 0.5, "--overwrite", "--out"),
            ("export", trained_file, "--overwrite", "--out"),
            ("report",),
        ):
            assert "Another slimcut command" in cli(*command, out, status=2).stderr
    assert before.items() <= files_in(out).items()


def test_a_run_that_finishes_while_another_starts_up_is_not_lost(cli, finished, folders, tmp_path, monkeypatch):
    begin = run.claim
    monkeypatch.setattr(run, "claim", lambda *all: (shutil.copytree(finished[0], tmp_path / "out"), begin(*all)))
    message = cli("prune", SMALL, "--data", folders, "--ratio", 0.5, "--out", tmp_path / "out", status=2).stderr
    assert "exists already" in message
    assert (tmp_path / "out" / "model.onnx").read_bytes() == (finished[0] / "model.onnx").read_bytes()


def test_an_earlier_run_stays_whole_until_the_new_one_has_finished(cli, trained_file, folders, out, monkeypatch):
    before = files_in(out)
    command = ("run", trained_file, "--data", folders, "--ratio", 0.2, "--time", 0, "--out", out, "--overwrite")
    with monkeypatch.context() as patch:
        fail_after(patch, conclude, "write_report", 0, OSError("the disk is full"))
        cli(*command, status=2)
    assert before.items() <= files_in(out).items()
    result = cli(*command, "--json").json
    assert all(Path(file).is_file() for file in result["files"])
    assert (out / "model.onnx").stat().st_size == result["after"]["onnx_bytes"] != len(before[out / "model.onnx"])
    assert not (out / "stages" / "sparse.safetensors").exists()
    assert not (out / "resume").exists()


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("stage-0.safetensors", 0),
        ("stage-best.safetensors", 0),
        (".notes.partial", 0),
        ("training.safetensors", 2),
        ("run.json", 2),
        ("run.lock", 2),
    ],
)
def test_a_users_own_file_in_resume_stays(cli, trained_file, folders, tmp_path, name, status):
    (tmp_path / "resume").mkdir()
    (own := tmp_path / "resume" / name).write_bytes(content := b"{}" if "json" in name else trained_file.read_bytes())
    cli("prune", trained_file, "--data", folders, "--ratio", 0.2, "--out", tmp_path, "--overwrite", status=status)
    assert own.read_bytes() == content


def test_no_path_that_was_not_typed_is_written_down(cli, folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(folders / "train", "photos")
    Path("net.py").write_text(FACTORY)
    arguments = ("--data", "~/photos", "--ratio", 0.3, "--epochs", 4, "--finetune-epochs", 0, "--out", "~/out")
    cli("run", "net.py:Grey", *arguments)
    assert "net.py:14" in Path("out/report.html").read_text()
    for path, content in files_in(tmp_path / "out").items():
        assert str(tmp_path).encode() not in content and b"site-packages" not in content, path
