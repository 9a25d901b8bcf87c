"""A file that is damaged, or overwritten while it is in use, gives the old answer or an error."""

import os
import shutil

import numpy as np
import onnx
import pytest
import tilefuse as package
from tilefuse import Generator, InferenceSession, Plan, Session

from tests.python.common import raises

DEPTH = 1536  # The weights fill several blocks.
FEED = {"x": np.ones((1, DEPTH), np.float32)}


@pytest.fixture
def save_plan(build, tmp_path):
    def save(name, weight):
        built = build("y = MatMul(x, w)", FEED | {"w": np.full((DEPTH, 1024), weight, np.float32)})
        package.compile(built.proto).save(tmp_path / name)
        return tmp_path / name

    return save


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("position", [-1, -3_000_000, -6_000_000])
def test_damaged_weights_do_not_run(save_plan, tilefuse, tmp_path, position):
    path = save_plan("damaged.plan", 1)
    flip(path, position)
    plan = Plan.load(path)
    for use in [
        lambda: Plan.load(path, verify_weights=True),
        lambda: InferenceSession(path),
        lambda: Session(plan),
        lambda: Session(plan),  # The first refusal must not count as a reading.
        lambda: plan.save(tmp_path / "laundered.plan"),
    ]:
        with raises("invalid_plan", "damaged.plan.*weights are damaged"):
            use()
    assert "weights are damaged" in tilefuse("bench", path, status=1).stderr


def test_damaged_weights_do_not_generate(decoder, tmp_path):
    decoder.save(tmp_path / "decoder.plan")
    flip(tmp_path / "decoder.plan", -1)
    with raises("invalid_plan", "weights are damaged"):
        Generator(Plan.load(tmp_path / "decoder.plan"))


@pytest.mark.parametrize(
    "change", [shutil.copyfile, lambda _, path: os.truncate(path, 4096)], ids=["copy", "cut"]
)
def test_overwriting_a_loaded_plan(save_plan, change):
    path = save_plan("live.plan", 1)
    used, verified, unread = Plan.load(path), Plan.load(path, verify_weights=True), Plan.load(path)
    session = Session(used)
    change(save_plan("new.plan", 2), path)
    for one in session, Session(used), Session(verified):
        assert (one.run(FEED)["y"] == DEPTH).all()
    with raises("io", "live.plan.*since it was opened"):
        Session(unread)


def test_a_loaded_plan_outlives_its_name(save_plan):
    plan = Plan.load(save_plan("live.plan", 1))
    save_plan("live.plan", 2).unlink()
    assert (Session(plan).run(FEED)["y"] == DEPTH).all()


@pytest.fixture
def external(build, tmp_path):
    """A model whose weight is used as it lies in its file."""
    built = build("y = Add(x, w)", FEED | {"w": np.full(DEPTH, 2, np.float32)})
    onnx.save(built.proto, tmp_path / "model.onnx", save_as_external_data=True, location="data.plan")
    return tmp_path / "model.onnx", tmp_path / "data.plan"


@pytest.mark.parametrize("size", [0, 4 * DEPTH])
def test_overwriting_external_data_after_compiling(external, size):
    model, data = external
    session = InferenceSession(model)
    data.write_bytes(bytes(size))
    assert (session.run(None, FEED)[0] == 3).all()


def test_saving_spares_the_model_and_its_data(external, tmp_path):
    model, data = external
    before = model.read_bytes(), data.read_bytes()
    (tmp_path / "link.plan").symlink_to(model)
    for plan in package.compile(model), package.compile(model.read_bytes(), data_folder=tmp_path):
        for path in model, data, tmp_path / "link.plan":
            with raises("invalid_argument", "will not overwrite"):
                plan.save(path)
    assert (model.read_bytes(), data.read_bytes()) == before
