import os
import shutil
import subprocess

import pytest

import dropsde
from tests.helpers import command, run

NAME = "<script>alert(1)</script>"
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
# Shows the report in frames of two widths, and writes what it finds into its own title.
HARNESS = """
<iframe src=report.html width=1300></iframe><iframe src=report.html width=360></iframe><script>
onload = () => document.title = [frames[0], frames[1]].map(({document: page}) => [
  page.documentElement.scrollWidth <= page.documentElement.clientWidth,
  page.images.length > 1 && [...page.images].every(image => image.naturalWidth > 0),
  page.scripts.length,
  [...page.querySelectorAll("section")].map(section => section.id).join(">")].join()).join(";")
</script>"""


# Scrubs to the start, and then plays to the end.
PLAYING = """
<iframe src=report.html width=1300></iframe><script>
onload = () => {
  const page = frames[0].document, said = [];
  const [slider, button, clock, canvas] = ["input", "button", "output", "canvas"].map(
    part => page.querySelector(".player " + part));
  const end = canvas.toDataURL();
  said.push(clock.value);
  slider.value = 0;
  slider.dispatchEvent(new Event("input"));
  said.push(clock.value, canvas.toDataURL() != end);
  button.click();
  said.push(button.textContent);
  setTimeout(() => {
    document.title = [...said, clock.value, button.textContent, canvas.toDataURL() == end].join();
  }, 2000);
}
</script>"""
needs_browser = pytest.mark.skipif(not (BROWSER or os.environ.get("CI")), reason="needs Chromium")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    run(
        folder,
        cases={NAME: {}, "other": {"noise.sigma": 1}},
        analyses=["regularizer", "long_run", "settled"],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dropsde.runner.execute.simulate", None)
        assert command("plot", folder).exit_code == 0
    return folder


def test_the_page_is_self_contained_and_names_stay_text(folder):
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "://" not in page
    assert NAME not in page
    assert "&lt;script&gt;" in page
    assert "At fixed weights the noise adds vR" in page


def in_a_browser(harness, folder, profile):
    """Return the title that the harness gives itself, with no network."""
    (folder / "harness.html").write_text(harness)
    flags = (
        "headless disable-gpu disable-quic no-first-run disable-background-networking "
        "disable-component-update disable-sync allow-file-access-from-files dump-dom"
    )
    flags = [*flags.split(), f"user-data-dir={profile}", "host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["virtual-time-budget=10000"]
    flags += ["no-sandbox"] if os.geteuid() == 0 else []
    program = [BROWSER, *(f"--{flag}" for flag in flags), (folder / "harness.html").as_uri()]
    shown = subprocess.run(program, capture_output=True, text=True, timeout=120).stdout
    return shown.partition("<title>")[2].partition("</title>")[0]


@needs_browser
def test_in_a_browser_the_page_fits_wide_and_narrow(folder, tmp_path):
    each = "true,true,1,answer&gt;verdicts&gt;figures&gt;tables&gt;glossary&gt;reproduce"
    assert in_a_browser(HARNESS, folder, tmp_path) == f"{each};{each}"


@needs_browser
def test_in_a_browser_the_trajectories_can_be_scrubbed_and_played(folder, tmp_path):
    assert in_a_browser(PLAYING, folder, tmp_path) == "time 2,time 0,true,Pause,time 2,Play,true"


def test_a_notebook_shows_the_verdicts_above_the_data(folder):
    shown = dropsde.open_results(folder)._repr_html_()
    assert shown.index("explicit regularizer") < shown.index("noisy_loss")
    assert NAME not in shown
