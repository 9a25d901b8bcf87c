"""ONNX's own tests, unedited and at their own tolerance: each passes or is refused by name."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tools import onnx_suite
from tools.environment import ROOT

UPDATE = "run `./dev exec python -m tools.onnx_suite`"
# Its expected values are wrong, as a test below shows.
INEXACT = ["node/test_dft_inverse_opset19"]
# Its indices count in another shape than the output's, a mistake that ONNX 1.24 has corrected.
MISPLACED = ["node/test_maxunpool_export_with_output_shape"]
# They put the last corner beyond the last element, a mistake that ONNX 1.24 has corrected.
OUTDATED = [f"node/test_resize_downsample_scales_{mode}_align_corners" for mode in ("cubic", "linear")]


@pytest.fixture(scope="module")
def absolute(command):
    return str(Path(command).resolve()) if "/" in command else command


@pytest.fixture(scope="module")
def verdicts(absolute):
    return onnx_suite.check(absolute)


def test_each_gets_a_verdict_and_none_is_wrong(verdicts):
    assert list(verdicts) == onnx_suite.all_tests()
    assert [test for test, one in verdicts.items() if one.outcome == "FAIL"] == INEXACT + MISPLACED + OUTDATED


@pytest.mark.parametrize("test", INEXACT)
def test_an_inverse_transform_is_exact_where_its_expected_value_is_not(tilefuse, tmp_path, test):
    folder = onnx_suite.DATA / test / "test_data_set_0"
    names = [one.name for one in onnx.load(folder.parent / "model.onnx").graph.input]
    flags = [f"--input={name}={folder}/input_{position}.pb" for position, name in enumerate(names)]
    tilefuse("run", folder.parent / "model.onnx", *flags, "-o", ".")
    x, expected = (
        numpy_helper.to_array(onnx.load_tensor(folder / f"{name}_0.pb")) for name in ("input", "output")
    )
    z = np.fft.ifft(x.astype(float) @ [1, 1j], axis=1)
    exact = np.stack([z.real, z.imag], -1)
    assert np.allclose(np.load(tmp_path / "y.npy"), exact, rtol=1e-3, atol=1e-7)
    assert not np.allclose(exact, expected, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("test", OUTDATED)
def test_aligned_corners_are_the_inputs_where_the_expected_ones_are_not(tilefuse, tmp_path, test):
    folder = onnx_suite.DATA / test / "test_data_set_0"
    flags = [f"--input=X={folder}/input_0.pb", f"--input=scales={folder}/input_1.pb"]
    tilefuse("run", folder.parent / "model.onnx", *flags, "-o", ".")
    x, expected = (
        numpy_helper.to_array(onnx.load_tensor(folder / f"{name}_0.pb")) for name in ("input", "output")
    )
    assert np.load(tmp_path / "Y.npy")[0, 0, 0, -1] == x[0, 0, 0, -1] != expected[0, 0, 0, -1]


def test_the_readme_counts_those_that_pass(verdicts):
    outcomes = [one.outcome for test, one in verdicts.items() if test.startswith("node/")]
    claim = f"{outcomes.count('PASS'):,} of ONNX's {len(outcomes):,} node tests pass"
    assert claim in " ".join((ROOT / "README.md").read_text().split())


def test_fusion_changes_no_verdict(absolute, verdicts):
    assert onnx_suite.check(absolute, "--no-fuse") == verdicts


def test_a_refusal_names_an_operator_or_a_type(verdicts):
    for test, (outcome, reasons) in verdicts.items():
        if outcome == "UNSUPPORTED":
            text = onnx.printer.to_text(onnx.load(onnx_suite.DATA / test / "model.onnx"))
            subjects = [reason.partition(":")[0].rpartition(".")[2] for reason in reasons]
            assert all(
                subject in text or subject in ("its type", "an initializer") for subject in subjects
            ), test


def test_the_list_of_refused_tests_is_current(verdicts):
    assert onnx_suite.list_of_refused(verdicts) == onnx_suite.REFUSED.read_text(), UPDATE


def test_the_table_of_operators_is_current(absolute, verdicts, tmp_path):
    table = onnx_suite.table_of_operators(absolute, verdicts, tmp_path)
    assert onnx_suite.docs_with(table) == onnx_suite.DOCS.read_text(), UPDATE
