import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

import checksame
from checksame.cli.main import app
from checksame.dumps.compare.error_map import error_map
from checksame.dumps.pair.pairing import Pair
from checksame.report.diff.page import write_diff_page

HOSTILE = "<img src=x onerror=document.title='run'><!--<script>\x1b"
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync --window-size=1280,900 --dump-dom"
PROBE = """<script>
const text = (selector) => document.querySelector(selector).textContent;
const count = (selector) => document.querySelectorAll(selector).length;
const click = (node) => node.dispatchEvent(new MouseEvent("click", { bubbles: true }));
const seen = {};
try { %s } catch (error) { seen.error = String(error); }
document.documentElement.innerHTML = "<pre></pre>";
document.querySelector("pre").textContent = JSON.stringify(seen);
</script>"""


@pytest.fixture
def browse(tmp_path):
    """Opens a page in headless Chromium, runs a script in it, and gives what that put into `seen`."""
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (browser := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("no Chromium on PATH")

    def run(page, script):
        probe = tmp_path / "probe.html"
        probe.write_text(page.read_text("utf-8").replace("</body>", PROBE % script + "</body>"), "utf-8")
        root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        command = [browser, *FLAGS.split(), *root, f"--user-data-dir={tmp_path / 'profile'}", probe.as_uri()]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
        return json.loads(html.unescape(re.search("<pre>(.*)</pre>", done.stdout)[1]))

    return run


@pytest.fixture
def runs(tmp_path):
    torch.manual_seed(0)
    good = {f"step_{s}.layers.{n}.{HOSTILE}": torch.randn(6, 4, 64) for s in range(2) for n in range(3)}
    bad = {name: tensor * (1 + 1e-6) for name, tensor in good.items()}
    bad[f"step_1.layers.2.{HOSTILE}"][5, 3] *= -1
    torch.save(good, tmp_path / "a.pt")
    torch.save(bad, tmp_path / "b.pt")
    return tmp_path / "a.pt", tmp_path / "b.pt"


def invoke(*words):
    return CliRunner().invoke(app, list(map(str, words))).exit_code


def test_the_token_map_shows_the_wrong_head(runs):
    report = checksame.diff(*runs)
    found = error_map(report.first_divergence.comparison, report.options)
    assert (found.heads, found.errors.shape) == ("head", (4, 6))
    assert [axis.tolist() for axis in (found.errors > 0.01).nonzero()] == [[3], [5]]


def test_a_page_loads_nothing_and_an_error_replaces_it(runs, tmp_path):
    page = tmp_path / "page.html"
    assert invoke("diff", *runs, "--html", page) == 1
    assert not re.search(r"<(link|img|iframe)|<script[^>]* src|@import|url\(", page.read_text("utf-8"))
    assert invoke("diff", runs[0], tmp_path / "absent", "--html", page) == 2
    assert re.search("<title>ERROR .*absent does not exist", page.read_text("utf-8"))


def test_a_diff_of_20000_tensors_in_a_browser(runs, browse, tmp_path):
    report = checksame.diff(*runs)
    like = report.comparisons[0]
    for at in range(20_000):
        key = like.key._replace(step=2 + at // 100, layer=at % 50, name=f"more{at}")
        report.comparisons.append(replace(like, pair=Pair(replace(like.pair.a, key=key), like.pair.b)))
    write_diff_page(tmp_path / "page.html", report)
    seen = browse(
        tmp_path / "page.html",
        """
        seen.top = document.elementFromPoint(200, 40).closest("header")?.querySelector("h1").textContent;
        seen.opened = text("#details-title");
        seen.drawn = ["#heat [data-cell]", "#growth circle", "#tokens canvas", "img"].map(count);
        click(document.querySelector("#heat [data-cell='101']"));
        seen.clicked = [text("#details-title"), text("#growth-title"), count("#list tr")];
        document.querySelector("#search").value = "more19999";
        document.querySelector("#search").dispatchEvent(new Event("input"));
        click(document.querySelector("#list button"));
        seen.found = text("#details-title");
        """,
    )
    first = "step 1, layer 2, layers.2." + HOSTILE.replace("\x1b", "\\x1b")
    assert seen == {
        "top": f"FAIL first divergence at {first}",
        "opened": first,
        "drawn": [10_006, 3, 1, 0],
        "clicked": ["step 2, layer 1, more1", "Growth of the error by layer, in step 2", 2],
        "found": "step 201, layer 49, more19999",
    }


KERNEL = """
def skips_a_page(batch):
    k, v = (x[:, 0].float() for x in batch.unpaged())
    scores = batch.q.float() @ k.T * batch.sm_scale
    scores[..., 16:32] = -float("inf")
    return (scores.softmax(-1) @ v).to(batch.dtype)
"""


def test_a_finding_in_a_browser(browse, tmp_path):
    case, kernel, page = tmp_path / "case.toml", tmp_path / "kernel.py", tmp_path / "page.html"
    shape = 'requests = [[1, 50]]\nq_heads = 1\nhead_dim = 64\npage_order = "reversed"'
    case.write_text(f"name = {json.dumps(HOSTILE)}\n{shape}")
    kernel.write_text(KERNEL)
    assert invoke("check", case, "-b", f"{kernel}:skips_a_page", "--in-process", "--html", page) == 1
    script = """
        seen.title = text(".finding h2").includes("<img src=x");
        seen.images = count("img");
        seen.pages = [...document.querySelector(".pages").children].map((page) => page.textContent);
        seen.faults = [text(".page.faulty"), text("rect.missing"), count("rect.seen")];
    """
    assert browse(page, script) == {
        "title": True,
        "images": 0,
        "pages": ["3", "2", "1", "0"],
        "faults": ["2", "row 0: keys 16 to 31 missing", 2],
    }
