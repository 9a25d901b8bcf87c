"""Random operators have the right distributions, and a seed decides their bits."""

import math

import numpy as np
import pytest

from tests.command.codes import normal
from tests.command.model import assert_same_bits

X = {"x": np.zeros((3, 101, 211), np.float32)}
SHAPES = {"x": ["a", "b", "c"]}


def assert_uniform(values):
    """Kolmogorov and Smirnov's test, which true draws fail once in a thousand times."""
    ordered = np.sort(values.ravel())
    assert np.abs(ordered - np.linspace(0, 1, ordered.size)).max() < 1.95 / math.sqrt(ordered.size)


@pytest.mark.parametrize(("number", "dtype"), [(1, np.float32), (11, np.float64)])
def test_the_distributions(build, number, dtype):
    nodes = f"""y = RandomUniformLike<low = -1.0, high = 3.0, dtype = {number}>(x)
                z = RandomNormalLike<mean = 5.0, scale = 2.0, dtype = {number}>(x)"""
    uniform, normal = build(nodes, X, outputs="y z", shapes=SHAPES).run("--seed", 0)
    assert uniform.dtype == normal.dtype == dtype
    assert_uniform((uniform + 1) / 4)
    assert_uniform(np.array([1 + math.erf((z - 5) / math.sqrt(8)) for z in normal.ravel()]) / 2)
    assert abs(np.corrcoef(normal.ravel()[1:], normal.ravel()[:-1])[0, 1]) < 0.02


def test_an_element_depends_on_its_position_alone(build):
    model = build("r = RandomUniformLike<seed = 1.0>(x) y = Transpose(r)", X, shapes=SHAPES)
    expected = model.run("--reference")
    for threads in [1, 3]:
        assert_same_bits(model.run("--threads", threads), expected)
    assert_same_bits(build("y = RandomUniform<seed = 1.0, shape = [9]>()", X).run(), expected.T.ravel()[:9])


def test_nodes_are_independent_unless_they_share_a_seed(build):
    nodes = """a = RandomNormalLike(x) b = RandomNormalLike(x) c = RandomNormalLike<seed = 1.0>(x)
               d = RandomNormalLike<seed = 2.0>(x) e = RandomNormalLike<seed = 2.0>(x)"""
    *others, twin = build(nodes, X, outputs="a b c d e", shapes=SHAPES).run("--seed", 0)
    assert_same_bits(twin, others[-1])
    np.testing.assert_allclose(np.corrcoef([one.ravel() for one in others]), np.eye(4), atol=0.02)


def test_the_first_draws_of_a_seed_are_those_of_splitmix64(build):
    def mix(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    key = mix(int(np.float32(5).view(np.uint32)) + 1)
    expected = [(mix((key + n * 0x9E3779B97F4A7C15) % 2**64) >> 40) / 2**24 for n in range(1, 5)]
    assert build("y = RandomUniform<seed = 5.0, shape = [4]>()", X).run().tolist() == expected


def test_the_seed_and_the_number_of_the_run_decide(build):
    model = build("y = RandomUniform<shape = [50]>()", X)
    flags = ["", "", "--seed 1", "--seed 2", "--seed 1 --repeat 2", "--seed 2 --repeat 2", "--reference"]
    assert len({model.run(*one.split()).tobytes() for one in flags}) == len(flags)
    third = ["--seed", 2**64 - 1, "--repeat", 3]
    expected = model.run(*third, "--reference")
    for more in [], ["--trace", "trace.json"], ["--no-fuse"]:
        assert_same_bits(model.run(*third, *more), expected)


def test_a_traced_run_has_room_for_outputs_whose_shapes_depend_on_its_draws(build):
    model = build("b = Bernoulli(x)  y = NonZero(b)", {"x": np.full(5000, 0.5, np.float32)})
    third = ["--seed", 1, "--repeat", 3]
    assert_same_bits(model.run(*third, "--trace", "trace.json"), model.run(*third, "--reference"))


def test_compare_gives_both_runs_the_same_draws(build, tilefuse):
    build("r = RandomNormalLike(x)  y = Add(x, r)", X, shapes=SHAPES).compile("--dim", "a=2")
    for flags in [], ["--seed", 9]:
        tilefuse("compare", "model.onnx", "model.plan", "--tolerance", 1e-5, *flags)


def test_ranks_agree_on_their_draws(build, launcher, random):
    """Each rank multiplies by its own columns, so the noise comes back only if all drew the same."""
    nodes = "noise = RandomNormalLike(x)  y = MatMul(noise, w)"
    w = normal(random, (8, 64))
    model = build(nodes, {"x": np.zeros((3, 8), np.float32), "w": w}, outputs="noise y")
    flags = ["--tensor-parallel", 2, "--repeat", 2]
    first, second, seeded = (
        model.run_together(launcher, [{}, {}], *flags, *seed) for seed in ([], [], ["--seed", 3])
    )
    np.testing.assert_allclose(first[1], first[0] @ w, atol=1e-4)
    assert not np.array_equal(first[0], second[0])
    assert_same_bits(seeded[0], model.run("--seed", 3, "--repeat", 2)[0])
    model.run_together(launcher, [{}, {}], "--reference")


def test_bernoulli_is_1_with_the_given_chance(build):
    chances = np.float32([0, 0.2, 1])
    drawn = build("y = Bernoulli<dtype = 9>(x)", {"x": np.tile(chances, (20_000, 1))}).run("--seed", 0)
    assert drawn.dtype == bool
    np.testing.assert_allclose(drawn.mean(0), chances, atol=0.01)
    assert (drawn[:, [0, 2]] == [False, True]).all()


def test_multinomial_draws_each_class_by_its_share(build):
    shares = np.float32([[0, 0.7, 0.3, 0], [0.1, 0, 0.4, 0.5]])
    with np.errstate(divide="ignore"):
        drawn = build("y = Multinomial<sample_size = 20000>(x)", {"x": np.log(shares) + 3}).run("--seed", 0)
    assert drawn.dtype == np.int32
    found = np.array([np.bincount(row, minlength=4) for row in drawn]) / 20_000
    np.testing.assert_allclose(found, shares, atol=0.015)
    assert not found[shares == 0].any()


@pytest.mark.parametrize(
    ("node", "complaint"),
    [("RandomNormal<shape = [-1]>()", "negative"), ("RandomUniformLike<dtype = 7>(x)", "draws floats")],
)
def test_a_refusal(build, node, complaint):
    assert complaint in build(f"y = {node}", X).refusal()


def test_dropout_drops_only_in_training(build):
    tensors = {"x": X["x"] + 3, "ratio": np.float32(0.25), "trains": np.array(True)}
    model = build(
        "y, kept = Dropout<seed = 5>(x, ratio, trains)", tensors, "x ratio trains", "y kept", SHAPES
    )
    y, kept = model.run()
    assert abs(kept.mean() - 0.75) < 0.01
    np.testing.assert_allclose(y, 4 * kept, rtol=1e-6)
    assert_same_bits(model.run(), [y, kept])
    for idle in {"ratio": np.float32(0)}, {"trains": np.array(False)}:
        assert_same_bits(model.run(**idle), [tensors["x"], np.ones_like(kept)])
    assert "its ratio must be" in model.refusal(ratio=np.float32(1))
