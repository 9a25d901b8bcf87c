"""Strings at a model's edge, in Python and for the command."""

import subprocess

import numpy as np
import onnx
import tilefuse

from tests.python.common import parsed, raises

MODEL = """(string[n] words, int64[m] picks) => (is_cat, echo, labels)
    <string cat = {"cat"}, string[2] table = {"no", "sí"}> {
    is_cat = Equal(words, cat)  echo = Concat<axis = 0>(words, table)  labels = Gather(table, picks) }"""
WORDS = ["dog", "cat", "", "猫", "dog"]
EXPECTED = {
    "is_cat": [False, True, False, False, False],
    "echo": [*WORDS, "no", "sí"],
    "labels": ["sí", "no"],
}


def test_strings_are_compared_and_moved(tmp_path):
    tilefuse.compile(parsed(MODEL)).save(tmp_path / "m.plan")
    for model in parsed(MODEL), tmp_path / "m.plan":
        session = tilefuse.InferenceSession(model)
        assert [one.type for one in session.get_outputs()] == ["tensor(bool)"] + ["tensor(string)"] * 2
        for words in WORDS, np.array(WORDS), np.array(WORDS, object), np.char.encode(WORDS):
            outputs = session.run(None, {"words": words, "picks": [1, 0]})
            assert [one.tolist() for one in outputs] == list(EXPECTED.values())
        with raises("invalid_argument", "holds 1, but the model takes strings"):
            session.run(None, {"words": [1], "picks": [0]})


def test_the_command_reads_and_writes_arrays_of_str(command, tmp_path):
    onnx.save(parsed(MODEL), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", words=WORDS, picks=[1, 0])
    subprocess.run([command, "run", "m.onnx", "-i", "in.npz", "-o", "out"], cwd=tmp_path, check=True)
    assert {name: np.load(tmp_path / "out" / f"{name}.npy").tolist() for name in EXPECTED} == EXPECTED


def test_an_operator_on_text_points_to_the_plugin():
    with raises("unsupported", r"StringConcat(?s:.*)plugin in ONNX Runtime"):
        tilefuse.compile(parsed("(string[1] x) => (y) { y = StringConcat(x, x) }"))
    with raises("unsupported", "Cast: strings are not supported"):
        tilefuse.compile(parsed("(string[1] x) => (y) { y = Cast<to = 1>(x) }"))
