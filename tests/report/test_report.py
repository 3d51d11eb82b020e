"""The report, opened in a real browser."""

import csv
import json
import shlex
import shutil

import pytest
import torch
from PIL import Image
from playwright.sync_api import sync_playwright

import slimcut
from slimcut.report.advice import advice
from slimcut.report.files import read_run
from slimcut.report.run import interval
from tests.conftest import FIXTURES

NAMES = ["猫", "狗", "<img src=x onerror=alert(1)>", "=HYPERLINK(1)", r"$\bad{$", "{{ 7*7 }}", "long" * 60]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


def opened(browser, folder, width=1100):
    """On its own, away from its folder, and it must ask for nothing else."""
    page, requests = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url := shutil.copy(folder / "report.html", folder.parent / "alone.html").as_uri())
    assert [each for each in requests if not each.startswith("data:")] == [url]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return page


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "out")


def edit(folder, change, name="result.json"):
    record = json.loads((folder / name).read_text())
    change(record)
    (folder / name).write_text(json.dumps(record))


def test_the_verdict_comes_first_and_every_plot_is_shown(browser, finished, out):
    page, after = opened(browser, out), finished[1].json["after"]
    assert page.inner_text("h1") == "The budget is met"
    table = page.locator("#comparison")
    assert table.bounding_box()["y"] + table.bounding_box()["height"] < 500
    low, high = interval(after["accuracy"], 120)
    for text in (f"{after['accuracy']:.2%}", f"{low:.1%} to {high:.1%}", "30kB", "MACs", "Latency in PyTorch"):
        assert text in table.inner_text()
    plots = {path.stem for path in (out / "plots").iterdir()}
    assert plots == {"stages", "curves", "gammas", "widths", "masks", "classes"}
    assert page.locator("img").count() == len(plots)
    assert "classifier keeps all 3 channels" in page.inner_text("body")
    assert torch.__version__.partition("+")[0] in page.inner_text("body")


def test_the_command_on_the_page_gives_the_same_model(browser, cli, out, tmp_path):
    _, *arguments = shlex.split(opened(browser, out).inner_text("pre"))
    cli(*arguments, "--out", tmp_path / "again")
    assert (tmp_path / "again" / "model.safetensors").read_bytes() == (out / "model.safetensors").read_bytes()


def test_the_figures_behind_the_plots_are_those_of_the_files(finished, out):
    result = finished[1].json
    cut, whole = (slimcut.load(out / "stages" / f"{name}.safetensors") for name in ("round1-cut", "sparse"))
    stays = torch.tensor([each == "1" for each in result["after"]["masks"]["features.0"]])
    assert torch.equal(whole.features[0].weight[stays], cut.features[0].weight)
    assert sum(result["after"]["right_by_class"]) == round(120 * result["after"]["accuracy"])
    assert sum(result["stages"][0]["epochs"][0]["gammas"]) == 16 + 32 + 32
    edit(out, lambda stored: stored["stages"][-1].update(kept=True))  # 30 validation images leave that to chance
    assert [step.name for step in read_run(out).steps] == [
        *("sparse training", "cut 1: just cut", "cut 1: recovered", "fine-tune 1", "exported as fp32")
    ]


def test_the_interval_is_wilsons():
    assert interval(0.9, 100) == pytest.approx((0.8256, 0.9448), abs=1e-4)
    assert interval(1.0, 10) == pytest.approx((0.7225, 1), abs=1e-4)


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.parametrize(("classes", "layers"), [(7, 7), (1000, 150)])
def test_names_stay_text_and_large_runs_stay_readable(browser, cli, out, classes, layers):
    def grow(result):
        names = NAMES + [f"class {number}" for number in range(len(NAMES), 1000)]
        result["classes"] = [{"name": name, "images": 2000} for name in names[:classes]]
        result["before"]["right_by_class"], result["after"]["right_by_class"] = [1500] * classes, [*range(classes)]
        result["after"]["masks"] = {name: "1101" * (8 + number) for number, name in enumerate(names[:layers])}
        result["pins"], result["warnings"] = names[:layers], NAMES

    edit(out, grow)
    edit(out, lambda config: config.update(data=NAMES[2], arguments=["run", "a b; $(x)"]), "config.json")
    cli("report", out)
    page = opened(browser, out, width=420 if classes == 7 else 1100)
    assert page.locator("script, img:not([src^='data:'])").count() == 0
    assert page.inner_text("pre") == "slimcut run 'a b; $(x)'"
    cells = page.locator("table:not(#ways) td.text")
    assert cells.count() == classes
    assert cells.all_inner_texts()[:7] == NAMES
    assert page.locator("table:not(#ways) td.text:visible").count() <= 20
    boxes = [cells.nth(row).bounding_box() for row in (0, 1)]
    cat, dog = (page.screenshot(full_page=True, clip={**box, "width": 30, "height": 24}) for box in boxes)
    assert cat != dog  # without a font, both would be the same empty box
    with Image.open(out / "plots" / "masks.png") as masks:
        assert masks.height / layers >= 15
    rows = list(csv.DictReader((out / "classes.csv").open(encoding="utf-8-sig", newline="")))
    assert [row["class"] for row in rows[:4]] == [*NAMES[:3], "'=HYPERLINK(1)"]


def test_the_report_is_rebuilt_from_the_json_alone(cli, finished, out):
    for path in [path for path in out.rglob("*.*") if path.name not in ("result.json", "config.json")]:
        path.unlink()
    cli("report", out)
    assert (out / "report.html").read_bytes() == (finished[0] / "report.html").read_bytes()


def test_a_single_stage_gets_a_report_on_request(cli, trained_file, folders, tmp_path):
    cli("prune", trained_file, "--data", folders, "--ratio", 0.5, "--out", tmp_path)
    cli("report", tmp_path)
    assert {path.stem for path in (tmp_path / "plots").iterdir()} == {"stages", "widths"}


def test_a_run_folder_that_recorded_less_still_gets_a_report(cli, tmp_path):
    out = shutil.copytree(FIXTURES / "run-0.1", tmp_path / "out")
    cli("report", out)
    assert {path.stem for path in (out / "plots").iterdir()} == {"stages", "curves", "widths"}


@pytest.mark.parametrize(("name", "table", "plots"), [("run", "classes.csv", 6), ("sweep", "sweep.csv", 6)])
def test_a_released_folder_opens_whole(cli, tmp_path, name, table, plots):
    old = FIXTURES / "a04811c" / name
    cli("report", out := shutil.copytree(old, tmp_path / "out"))
    assert (out / table).read_bytes() == (old / table).read_bytes()
    assert len(list((out / "plots").iterdir())) == plots


@pytest.mark.parametrize(("text", "message"), [(None, "has no result.json"), ("{", "damaged"), ("[]", "not that of")])
def test_a_folder_without_a_result_is_explained(cli, out, text, message):
    (out / "result.json").write_text(text) if text else (out / "result.json").unlink()
    assert message in cli("report", out, status=2).stderr


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"accuracy": 0.5}, "even with fine-tuning"),
        ({"macs": 1000, "latency_ms": 0.9}, "--max-latency"),
        ({"precision": "fp16", "latency_ms": 2}, "2.0x as long"),
        ({"right_by_class": [40, 5, 40]}, "“Sneaker” fell from 100% to 12%"),
    ],
)
def test_advice_follows_from_the_figures(out, change, phrase):
    def advised(after):
        def both(result):
            result["stages"][-1]["kept"] = True
            result["before"].update(accuracy=1, latency_ms=1, right_by_class=[40] * 3)
            result["after"].update({"accuracy": 1, "latency_ms": 1e-3, "right_by_class": [40] * 3} | after)

        edit(out, both)
        return " ".join(advice(read_run(out)))

    assert phrase not in advised({})
    assert phrase in advised(change)
