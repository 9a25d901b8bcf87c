"""Weights past 2 GB, in the model's external data and in the plan."""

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
