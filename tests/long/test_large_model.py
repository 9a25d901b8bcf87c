"""Weights past 2 GB, in the model's external data and in the plan."""

import functools
import resource

import numpy as np

ROWS, COLUMNS = 150_000, 4096  # 2.5 GB of float32


def test_external_data_and_plans_use_64_bit_offsets(tilefuse, tmp_path):
    table_bytes = ROWS * COLUMNS * 4
    random = np.random.default_rng(0)
    last_row = random.standard_normal(COLUMNS, np.float32)
    weight = random.standard_normal((COLUMNS, 8), np.float32)
    with (tmp_path / "weights.bin").open("wb") as file:
        file.seek(table_bytes - last_row.nbytes)
        file.write(last_row.tobytes() + weight.tobytes())
    (tmp_path / "model.onnxtxt").write_text(f"""<ir_version: 10, opset_import: ["" : 17]>
        model (int64[n] ids) => (y) <
          float[{ROWS}, {COLUMNS}] table = ["location": "weights.bin"],
          float[{COLUMNS}, 8] weight = ["location": "weights.bin", "offset": "{table_bytes}"]
        > {{ rows = Gather(table, ids)  y = MatMul(rows, weight) }}""")
    np.save(tmp_path / "ids.npy", np.array([ROWS - 1, 0]))

    tilefuse("compile", "model.onnxtxt", "-o", "model.plan")
    tilefuse("inspect", "model.plan", "--verify")
    tilefuse("run", "model.plan", "-i", "ids.npy", "-o", ".")
    assert (tmp_path / "model.plan").stat().st_size > table_bytes
    (tmp_path / "model.plan").unlink()
    expected = [last_row.astype(float) @ weight, np.zeros(8)]
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, rtol=0, atol=1e-3)


def test_compiling_takes_no_more_private_memory_than_the_weights(tilefuse, tmp_path):
    """Layers of three projections, which are merged and then packed: 3 GB in all."""
    layers, width = 16, 4000
    weights, nodes, size = [], [], width * width * 4
    block = np.random.default_rng(0).standard_normal((width, width), np.float32)
    with (tmp_path / "weights.bin").open("wb") as file:
        for layer in range(layers):
            for name in "qkv":
                place = f'["location": "weights.bin", "offset": "{file.tell()}"]'
                weights.append(f"float[{width}, {width}] w{name}{layer} = {place}")
                nodes.append(f"{name}{layer} = MatMul(x{layer}, w{name}{layer})")
                block[0, 0] += 1  # Equal weights would be stored once.
                block.tofile(file)
            nodes.append(f"x{layer + 1} = Concat<axis = 0>(q{layer}, k{layer}, v{layer})")
    (tmp_path / "model.onnxtxt").write_text(f"""<ir_version: 10, opset_import: ["" : 17]>
        model (float[n, {width}] x0) => (x{layers}) <{", ".join(weights)}> {{ {" ".join(nodes)} }}""")

    allowed = len(weights) * size + 300_000_000
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_DATA, (allowed, allowed))
    assert (
        f"{layers * 2} steps"
        in tilefuse("compile", "model.onnxtxt", "-o", "model.plan", preexec_fn=limit).stdout
    )
    assert (tmp_path / "model.plan").stat().st_size > len(weights) * size
    for name in ("model.plan", "weights.bin"):
        (tmp_path / name).unlink()
