"""The pages, as text and in a browser with no network."""

import base64
import html
import io
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import dropsde
from dropsde.report.html.page import write_report
from dropsde.report.html.tables import OUTSIDE, tables_of
from dropsde.report.overview import Overview
from dropsde.results.folder import ResultsFolder
from tests.helpers import command, run
from tests.results.made_up import made_up

NAME = "<script>alert(1)</script> $a$ (b)"
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
# Opens the pages in frames, tries them as a reader would, and writes what it saw into its title.
HARNESS = """<meta charset=utf-8>
<iframe src=run/report.html width=1280 height=720></iframe>
<iframe src=run/report.html width=390 height=844></iframe>
<iframe src=compared/comparison.html width=390 height=844></iframe><script>
function look({document: page, innerHeight}) {
  const all = (query) => [...page.querySelectorAll(query)], box = (e) => e.getBoundingClientRect();
  const seen = {
    fits: page.documentElement.scrollWidth <= page.documentElement.clientWidth,
    scripts: page.scripts.length,
    first_screen: [".lead", ".trust", "#answer img"].map(
      (query) => all(query).length > 0 && all(query).every((e) => box(e).bottom <= innerHeight)),
    lost_anchors: all("a[href^='#']").filter((a) => !page.getElementById(a.hash.slice(1))).length,
    contents: all("nav a").length,
    pdfs: all("figure").map((figure) => figure.querySelector("a").getAttribute("href")),
    csvs: all("details.table").map((table) => table.querySelector("a[download]").download),
  };
  const figure = all("figure").at(-1), image = figure.querySelector("img");
  seen.scales = [box(image).width / image.naturalWidth];
  figure.querySelector("label").click();
  seen.scales.push(box(image).width / image.naturalWidth);
  const frame = page.querySelector("#tables .scrolls");
  frame.scrollLeft = 1e4;
  const label = box(frame.querySelector("tbody th"));
  seen.table = {scrolled: frame.scrollLeft, label: [label.left - box(frame).left, label.width]};
  seen.still_fits = page.documentElement.scrollWidth <= page.documentElement.clientWidth;
  return seen;
}
onload = () => {
  const [wide, narrow, compared] = [0, 1, 2].map((k) => look(frames[k]));
  const player = frames[0].document.querySelector(".player");
  const [slider, button, clock, canvas] = ["input", "button", "output", "canvas"].map(
    (part) => player.querySelector(part));
  const end = canvas.toDataURL(), states = [];
  const note = () => states.push({
    panels: [...player.querySelectorAll(".scenes > div")].map((panel) => panel.innerText),
    clock: clock.value, button: button.textContent, at_end: canvas.toDataURL() == end});
  note();
  slider.value = 0;
  slider.dispatchEvent(new Event("input"));
  button.click();
  note();
  setTimeout(() => {
    note();
    document.title = JSON.stringify({wide, narrow, compared, states});
  }, 2000);
}
</script>"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages") / "run"
    results = run(
        folder,
        cases={NAME: {}, "other": {"noise.sigma": 1}},
        sweep={"dynamics.duration": [1, 4]},
        analyses=["regularizer", "settled"],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dropsde.runner.execute.simulate", None)
        assert command("plot", folder).exit_code == 0
    dropsde.compare(results, results.sel(case=NAME)).save(folder.with_name("compared"))
    return folder


@pytest.fixture(scope="module")
def seen(folder, tmp_path_factory):
    if not (BROWSER or os.environ.get("CI")):
        pytest.skip("needs Chromium")
    (harness := folder.with_name("harness.html")).write_text(HARNESS)
    flags = (
        "headless disable-gpu disable-quic no-first-run disable-background-networking "
        "disable-component-update disable-sync allow-file-access-from-files dump-dom"
    )
    flags = [*flags.split(), f"user-data-dir={tmp_path_factory.mktemp('profile')}"]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND", "virtual-time-budget=10000"]
    flags += ["no-sandbox"] if os.geteuid() == 0 else []
    program = [BROWSER, *(f"--{flag}" for flag in flags), harness.as_uri()]
    shown = subprocess.run(program, capture_output=True, text=True, timeout=120).stdout
    return json.loads(html.unescape(shown.partition("<title>")[2].partition("</title>")[0]))


def test_the_pages_are_self_contained_and_names_stay_text(folder):
    for file in (folder / "report.html", folder.with_name("compared") / "comparison.html"):
        page = file.read_text(encoding="utf-8")
        assert "://" not in page
        assert str(folder.parent) not in page
        assert NAME not in page
        assert html.escape(NAME) in page


def test_a_term_is_explained_once_where_it_first_appears(folder):
    page = (folder / "report.html").read_text(encoding="utf-8").partition('id="glossary"')[0]
    first_screen = page.partition('id="details"')[0]
    for term in ("spread of norms", "replica", "settled"):
        assert f"<dt>{term}</dt>" in first_screen
    terms = re.findall("<dt>(.*?)</dt>", page)
    assert "R" in terms
    assert len(terms) == len(set(terms))


def test_a_tables_file_has_its_numbers_under_the_names_that_the_summary_uses(folder):
    page = (folder / "report.html").read_text(encoding="utf-8")
    text = base64.b64decode(re.search(r'base64,([^"]*)" download="means.csv"', page)[1]).decode()
    linked, summary = pd.read_csv(io.StringIO(text)), pd.read_csv(folder / "summary.csv")
    pd.testing.assert_frame_equal(linked, summary[linked.columns])
    assert "tail_norm_spread_mean, _low and _high" in page
    shown = [float(entry) for entry in re.findall(r"</th><td>(\S+) ", page)[:4]]
    assert shown == pytest.approx(linked["tail_norm_spread_mean"].tolist(), abs=0.06)


def test_no_table_has_a_number_from_outside_a_theorys_range():
    values, outside = np.ones((2, 4)), np.array([[True], [False]])
    theory = {"values": 3 * values, "flagged": outside}
    results = made_up(values, baselines={"predicted": theory}, sweep={"noise.sigma": [1, 2]})
    crossover = results.to_dataset()[["sigma"]].assign(
        predicted=("sigma", [0.042, 0.5]), flagged=("sigma", [1.0, 0.0])
    )
    results["analysis/crossover"] = crossover.assign_attrs(title="Crossover")
    _, differences, analysis = tables_of(Overview(results))
    assert differences.rows == [["1", *[OUTSIDE] * 3], ["2", *["-2"] * 3]]
    assert analysis.rows == [["1", OUTSIDE, "yes"], ["2", "0.5", "no"]]


def test_a_measurement_may_end_in_high_and_a_folders_name_need_not_be_utf8(tmp_path):
    results = run(record={"points": 5, "measure": {"norm_high": lambda w: w["w"].max()}})
    folder = ResultsFolder(tmp_path / os.fsdecode(b"r\xe9sultats"))
    page = write_report(Overview(results), folder).read_text(encoding="utf-8")
    assert "<th>norm high</th>" in page
    assert "<h1>r\N{REPLACEMENT CHARACTER}sultats</h1>" in page


@pytest.mark.parametrize("screen", ["wide", "narrow"])
def test_in_a_browser_the_first_screen_has_the_lead_the_trust_and_a_picture(seen, screen):
    assert seen[screen]["first_screen"] == [True] * 3
    assert seen[screen]["fits"]
    assert seen[screen]["scripts"] == 1


@pytest.mark.parametrize(("screen", "home"), [("wide", "run"), ("compared", "compared")])
def test_in_a_browser_every_link_leads_somewhere(seen, folder, screen, home):
    page = seen[screen]
    assert (page["contents"] > 3, page["lost_anchors"]) == (True, 0)
    assert len(set(page["pdfs"])) == len(page["pdfs"]) > 1
    for link in page["pdfs"]:
        assert (folder.with_name(home) / link).read_bytes().startswith(b"%PDF")
    assert len(set(page["csvs"])) == len(page["csvs"]) > 1


@pytest.mark.parametrize("screen", ["narrow", "compared"])
def test_on_a_narrow_screen_figures_can_be_enlarged_and_row_labels_stay(seen, screen):
    page = seen[screen]
    # A label of 8.5 points is 24 pixels high in the file.
    small, enlarged = (24 * scale for scale in page["scales"])
    assert small < 12 < enlarged
    offset, width = page["table"]["label"]
    assert page["table"]["scrolled"] > 0
    assert (offset, width < 195) == (pytest.approx(0, abs=1), True)
    assert page["still_fits"]


def test_in_a_browser_each_panel_shows_its_own_time_and_can_be_played(seen):
    end, start, played = seen["states"]
    titles = [f"{case}, duration = {time}" for case in (NAME, "other") for time in (1, 4)]
    assert end["panels"] == [f"{title}\ntime {title[-1]}" for title in titles]
    assert start["panels"] == [f"{title}\ntime 0" for title in titles]
    assert (end["clock"], start["clock"]) == ("frame 5 of 5", "time 0")
    assert (start["button"], start["at_end"]) == ("Pause", False)
    assert played == end


def test_a_notebook_shows_the_verdicts_above_the_data(folder):
    shown = dropsde.open_results(folder)._repr_html_()
    assert shown.index("explicit regularizer") < shown.index("noisy_loss")
    assert NAME not in shown
