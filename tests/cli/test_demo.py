"""The demo, run from a built wheel outside the checkout."""

import json
import os
import subprocess
import sys
import zipfile

from tests.conftest import ROOT


def test_the_demo_runs_from_a_wheel(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        assert archive.getinfo("slimcut/data/fashion_mnist/sample.npz").file_size <= 4_000_000
        assert b"Zalando" in archive.read("slimcut/data/fashion_mnist/LICENSE")

    script = "import slimcut.cli.app as app; assert 'site' in app.__file__ and 'src' not in app.__file__; app.main()"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run([sys.executable, "-c", script, "demo"], cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    result = json.loads((tmp_path / "slimcut-demo" / "result.json").read_text())
    assert result["before"]["params"] >= 4 * result["after"]["params"]
    assert result["after"]["accuracy"] > 0.8
    assert not result["warnings"]
    assert result["stages"][-1]["epochs"][-1]["val_accuracy"] > 0.75  # a discarded fine-tuning must not hide a failure
    assert f"{result['after']['accuracy']:.2%}" in done.stdout.decode()
