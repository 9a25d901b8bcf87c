"""The generator of graphs must notice a library that has been made wrong on purpose."""

import json
import shlex
import subprocess

import pytest

from tests.differential.patterns import generate
from tests.differential.trial import complaint_about
from tools.environment import BUILD, ROOT

RELEASE = BUILD / "release"
# The library, the file, its text, and what takes the place of that.
FAULTS = {
    "an outside consumer ignored": (
        "compiler",
        "passes/driver/rewriter.cc",
        "if (!std::ranges::contains(readers, use.node)) {",
        "if (readers.empty()) {",
    ),
    "a bias on the wrong axis": (
        "runtime",
        "backend/cpu/matmul/kernel.cc",
        "for (int64_t index = 0; index < strips.count(); ++index) {",
        "for (Matrix& side : side_inputs) if (cell.rows.size == columns) side = side.transposed();\n"
        "for (int64_t index = 0; index < strips.count(); ++index) {",
    ),
    "a last block skipped": (
        "runtime",
        "backend/cpu/matmul/kernel.cc",
        "const Partition blocks{depth.size, tiles_.depth};",
        "const Partition blocks{depth.size > 128 ? depth.size / 128 * 128 : depth.size, tiles_.depth};",
    ),
}


def faulty_library(folder, library, file, right, wrong):
    """Compiles one changed file, and links it with the other objects of the release build."""
    source = (ROOT / file).read_text()
    assert source.count(right) == 1
    (folder / "faulty.cc").write_text(source.replace(right, wrong))
    commands = json.loads((RELEASE / "compile_commands.json").read_text())
    [words] = [shlex.split(one["command"]) for one in commands if one["file"] == str(ROOT / file)]
    original = words[words.index("-o") + 1]
    subprocess.run([*words[: words.index("-o")], "-w", "-c", "faulty.cc"], cwd=folder, check=True)

    target = f"lib/libtilefuse_{library}.so"
    link = subprocess.check_output(["ninja", "-t", "commands", "-s", target], cwd=RELEASE, text=True)
    link = link.replace(original, str(folder / "faulty.o")).replace(
        f"-o {target}", f"-o {folder / 'faulty.so'}"
    )
    words = [word for word in shlex.split(link) if word not in (":", "&&") and "dependency-file" not in word]
    subprocess.run(words, cwd=RELEASE, check=True)
    return folder / "faulty.so"


@pytest.mark.parametrize("fault", FAULTS)
def test_the_graphs_of_the_usual_tests_catch_it(monkeypatch, tmp_path, fault):
    library = faulty_library(tmp_path, *FAULTS[fault])
    with monkeypatch.context() as patch:
        patch.setenv("LD_PRELOAD", str(library))
        caught = next(
            case for case in map(generate, range(300)) if complaint_about(case, "tilefuse", tmp_path)
        )
    assert complaint_about(caught, "tilefuse", tmp_path) is None
