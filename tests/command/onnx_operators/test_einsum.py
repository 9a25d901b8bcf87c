"""Einsum agrees with NumPy's, and its products are matmuls."""

import numpy as np
import pytest

from tests.command.model import assert_within
from tests.command.operators import assert_close, symbolic


def einsum(build, equation, arrays, has_symbols=False):
    tensors = {f"x{position}": array for position, array in enumerate(arrays)}
    names = " ".join(tensors)
    nodes = f'y = Einsum<equation = "{equation}">({", ".join(tensors)})'
    return build(nodes, tensors, names, shapes=symbolic(tensors, names) if has_symbols else None)


@pytest.mark.parametrize("has_symbols", [False, True])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqhd, bkhd -> bhqk", [(2, 3, 4, 5), (2, 7, 4, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...j,j->...i", [(2, 3, 4, 5), (5,)]),
        ("bA", [(2, 3)]),
        ("iji,jkk->j", [(3, 2, 3), (2, 4, 4)]),
        ("iii", [(3, 3, 3)]),
        ("ijikj->kji", [(2, 3, 2, 4, 3)]),
        ("ab,bc,cd,b->da", [(2, 3), (3, 4), (4, 5), (3,)]),
        ("ab,cd,bc,de->ea", [(2, 3), (4, 5), (3, 4), (5, 2)]),
        ("bi,bj,bk,bijk->b", [(2, 3), (2, 4), (1, 5), (2, 3, 4, 5)]),
        ("i,i,i,j", [(1,), (1,), (3,), (2,)]),
        ("i,j,->ij", [(3,), (4,), ()]),
        ("ij,jk", [(3, 1), (4, 2)]),
        ("ij,jk", [(3, 0), (0, 2)]),
    ],
)
def test_it_agrees_with_numpy(build, random, equation, shapes, has_symbols):
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
    expected = np.asarray(np.einsum(equation, *arrays))
    assert_close(einsum(build, equation, arrays, has_symbols).run(), [expected])


def test_a_product_is_one_step(build):
    model = einsum(build, "bqhd,bkhd->bhqk", [np.ones((2, 3, 4, 5), np.float32)] * 2)
    assert [step["op"] for step in model.inspect()["steps"]] == ["MatMul"]


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("i,j,k,ij,jk->", [(300,), (300,), (300,), (300, 300), (300, 300)]),
        ("ab,bc,cd->ad", [(900, 2), (2, 900), (900, 2)]),
        ("ab,cd,bc->ad", [(40, 40)] * 3),
    ],
)
def test_no_step_makes_more_than_the_inputs_hold(build, random, equation, shapes):
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
    model = einsum(build, equation, arrays)
    assert max(step["output_bytes"] for step in model.inspect()["steps"]) <= max(x.nbytes for x in arrays)
    assert_within(model.run(), np.einsum(equation, *map(np.float64, arrays), optimize=True), 1e-4)


@pytest.mark.parametrize(
    ("equation", "complaint"),
    [
        ("ij", "a term for each"),
        ("ijk,ij", "does not suit"),
        ("i.j,ij", "not all letters"),
        ("ij,ij->k", "no input has"),
        ("ij,ij->ii", "twice"),
        ("ii,ij", "differ in size"),
        ("ij,jk", "broadcast"),
    ],
)
def test_a_refusal(build, equation, complaint):
    assert complaint in einsum(build, equation, [np.ones((2, 3), np.float32)] * 2).refusal()
