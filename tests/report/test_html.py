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
  page.images.length > 2 && [...page.images].every(image => image.naturalWidth > 0),
  page.scripts.length,
  [...page.querySelectorAll("section")].map(section => section.id).join(">")].join()).join(";")
</script>"""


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


@pytest.mark.skipif(not (BROWSER or os.environ.get("CI")), reason="needs Chromium")
def test_in_a_browser_the_page_fits_wide_and_narrow(folder, tmp_path):
    (folder / "harness.html").write_text(HARNESS)
    flags = (
        "headless disable-gpu disable-quic no-first-run disable-background-networking "
        "disable-component-update disable-sync allow-file-access-from-files dump-dom"
    )
    flags = [*flags.split(), f"user-data-dir={tmp_path}", "host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["no-sandbox"] if os.geteuid() == 0 else []
    program = [BROWSER, *(f"--{flag}" for flag in flags), (folder / "harness.html").as_uri()]
    shown = subprocess.run(program, capture_output=True, text=True, timeout=120).stdout
    each = "true,true,0,verdicts&gt;figures&gt;tables&gt;reproduce"
    assert f"<title>{each};{each}</title>" in shown


def test_a_notebook_shows_the_verdicts_above_the_data(folder):
    shown = dropsde.open_results(folder)._repr_html_()
    assert shown.index("Explicit regularizer") < shown.index("noisy_loss")
    assert NAME not in shown
