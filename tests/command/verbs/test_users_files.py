"""What the command writes never destroys a model, a plan or an input, and keeps a file's permissions."""

import os
import stat
import struct

import numpy as np
import onnx
import pytest

X = np.float32([[1, 2, 3, 4]])


@pytest.fixture
def lay_out(build, tmp_path):
    """Leaves a model with external data, its plan, and an input, under the names given."""

    def save(model="model.onnx", data="data.bin", plan="model.plan", x="x.npy"):
        built = build("y = Mul(x, w)", {"x": X, "w": 2 * X})
        built.compile()
        (tmp_path / "model.onnx").unlink()
        (tmp_path / "model.plan").rename(tmp_path / plan)
        onnx.save(
            built.proto,
            tmp_path / model,
            "protobuf",
            save_as_external_data=True,
            location=data,
            size_threshold=0,
        )
        with (tmp_path / x).open("wb") as file:
            np.save(file, X)

    return save


@pytest.fixture
def refused(tilefuse, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def check(*words):
        before = contents()
        assert "will not overwrite" in tilefuse(*words, status=1).stderr
        assert contents() == before

    return check


def spellings(folder, name, link):
    (folder / link).symlink_to(name)
    (folder / "here").symlink_to(".")
    return [name, folder / name, f"none/../{name}", f"here/{name}", link]


@pytest.mark.parametrize("victim", ["model.onnx", "data.bin", "model.plan", "x.npy"])
def test_a_trace_replaces_no_other_kind_of_file(lay_out, refused, tmp_path, victim):
    lay_out()
    for path in spellings(tmp_path, victim, "trace.json"):
        refused("run", "model.plan", "-i", "x.npy", "--trace", path)


@pytest.mark.parametrize("victim", ["model.onnx", "data.bin", "x.npy"])
def test_a_plan_replaces_no_other_kind_of_file(lay_out, refused, tmp_path, victim):
    lay_out()
    for path in spellings(tmp_path, victim, "link.plan"):
        refused("compile", "model.onnx", "-o", path)


def test_a_plan_does_not_replace_data_that_is_named_like_one(lay_out, refused):
    lay_out(data="data.plan")
    refused("compile", "model.onnx", "-o", "data.plan")


@pytest.mark.parametrize("role", ["model", "data", "plan", "x"])
@pytest.mark.parametrize(
    ("name", "flags"),
    [("t.json", "--trace t.json"), ("y.npy", "-o ."), ("output_0.pb", "-o new/.. --format pb")],
)
def test_a_run_spares_what_it_reads_whatever_the_name(lay_out, refused, role, name, flags):
    lay_out(**{role: name})
    file = name if role in ("model", "plan") else "model.onnx"
    refused("run", file, "-i", f"x={name if role == 'x' else 'x.npy'}", *flags.split())


def test_a_reference_run_spares_the_models_data(lay_out, refused):
    lay_out(data="y.npy")
    refused("run", "model.onnx", "--reference", "-i", "x.npy", "-o", ".")


def test_an_output_is_not_written_through_a_link_to_a_model(lay_out, refused, tmp_path):
    lay_out()
    (tmp_path / "y.npy").symlink_to("model.onnx")
    refused("run", "model.plan", "-i", "x.npy", "-o", ".")


def test_one_rank_spares_the_input_of_another(lay_out, refused, tmp_path):
    lay_out()
    for rank in "01":
        (tmp_path / rank).mkdir()
        np.save(tmp_path / rank / "y.npy", X)
    refused("run", "model.plan", "--ranks", 2, "-i", "{rank}/y.npy", "-o", "1")


def test_the_trace_and_an_output_cannot_share_a_name(lay_out, tilefuse):
    lay_out()
    assert (
        "both" in tilefuse("run", "model.plan", "-i", "x.npy", "-o", ".", "--trace", "y.npy", status=1).stderr
    )


def test_earlier_results_are_replaced_and_keep_their_modes(lay_out, tilefuse, tmp_path):
    lay_out()
    modes = {"compiled": 0o600, "timeline": 0o640, "y.npy": 0o666}

    def write_all():
        tilefuse("compile", "model.onnx", "-o", "compiled", umask=0o022)
        tilefuse("run", "compiled", "-i", "x.npy", "-o", ".", "--trace", "timeline", umask=0o022)
        return {name: (tmp_path / name).stat() for name in modes}

    first = write_all()
    for name, mode in modes.items():
        assert stat.S_IMODE(first[name].st_mode) == 0o644
        (tmp_path / name).chmod(mode)
    for name, status in write_all().items():
        assert status.st_ino != first[name].st_ino
        assert stat.S_IMODE(status.st_mode) == modes[name]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner_and_its_access_list(lay_out, tilefuse, tmp_path):
    lay_out()
    plan, anyone = tmp_path / "model.plan", 2**32 - 1
    os.chown(plan, 1234, 5678)
    # The owner writes and user 42 reads. The mode's bits for the group are then only a mask.
    entries = [(0x01, 6, anyone), (0x02, 4, 42), (0x04, 0, anyone), (0x10, 4, anyone), (0x20, 0, anyone)]
    access = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    try:
        os.setxattr(plan, "system.posix_acl_access", access)
    except OSError:
        pytest.skip("this file system has no access lists")
    tilefuse("compile", "model.onnx", "-o", plan)
    assert (plan.stat().st_uid, plan.stat().st_gid) == (1234, 5678)
    assert os.getxattr(plan, "system.posix_acl_access") == access
