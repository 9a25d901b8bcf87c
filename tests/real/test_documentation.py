"""Every example runs. They share a folder, as a reader's would, and the README's come first."""

import re
import shutil

import pytest

from tests.documented import PACKAGES, PAGES, ROOT, examples_of, imitate_checkout, run_examples

# What each page's examples must print. A page that gains its first example needs a row.
EXPECTED = {
    "README.md": r"Paris",
    "docs/calibration.md": r"^0\.9[5-9]\d*$",
    "docs/chat.md": r"(?s)Paris.*\S",
    "docs/checkpoints.md": r"(?s)Wrote build/checkpoint\.plan.*Paris",
    "docs/custom-operators.md": r"(?s)gate\.plan: 1 step.* a run ",
    "docs/dynamic-models.md": r"^\(2, 3\)\n\(3,\)$",
    "docs/generation.md": r"(?s)Wrote build/paged\.plan.*^0: \d+$.*^1: \d+$",
    "docs/library.md": r"y\[0, 0\] = 256",
    "docs/onnxruntime.md": r"TilefuseExecutionProvider",
    "docs/python.md": r"GeneratorStatistics\(steps=",
    "docs/quantization.md": r"(?s)Wrote build/int8\.plan: \d+ steps, 2\d\d\.\d MB.*KL divergence 0\.00",
    "docs/ranks.md": r"(?s)4 ranks.* a run .*4 ranks",
    "docs/reliability.md": r"^0 of 20 failed",
    "docs/serving.md": r'"role":"assistant","content":"[^"]*Paris',
    "docs/text.md": r"(?s)The capital of France is Paris.*^\{'city': '.*^(yes|no)$",
    "models/README.md": r"(?s)float32\[128, 256\].* 0  Conv .* a run ",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = imitate_checkout(tmp_path_factory.mktemp("reader"))
    yield path
    shutil.rmtree(path)  # pytest keeps its last few runs' folders, and these files are large.


@pytest.mark.parametrize(
    "name",
    [str(page.relative_to(ROOT)) for page in PAGES if page != PACKAGES and any(examples_of(page).values())],
)
def test_a_page(folder, name):
    printed = run_examples(ROOT / name, folder)
    assert re.search(EXPECTED[name], printed, re.MULTILINE), printed


def test_no_example_hides_in_an_indented_block():
    for page in PAGES:
        prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
        for command in re.findall(r"^    ((?:\./dev|tilefuse|mpirun|cmake|pip) .*)", prose, re.MULTILINE):
            assert re.search(r"\b[A-Z]{3,}\b", command), f"{page.name}: {command} has no placeholder"


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), f"{page.name}: {target}"
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], (
                page.name
            )
