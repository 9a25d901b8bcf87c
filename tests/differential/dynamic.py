"""Generated graphs with sequences, optionals and ranks that depend on sizes, against ONNX Runtime.

    ./dev exec python -m tests.differential.dynamic FIRST_SEED COUNT

One session gets several shapes in turn. Whatever ONNX Runtime runs, tilefuse must run with the same result.
"""

import itertools
import sys
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import tilefuse
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

RUNS = 6
REFUSALS = Fail, InvalidArgument, RuntimeException


class Graph:
    """Writes ONNX's text syntax. Every tensor of floats holds small integers, so results are exact."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.names = (f"v{number}" for number in itertools.count())
        self.lines = []

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def add(self, text):
        name = next(self.names)
        self.lines.append(f"{name} = {text}")
        return name

    def integer(self, value):
        return self.add(f"Constant<value_int = {value}>()")

    def integers(self, *values):
        return self.add(f"Constant<value_ints = {list(values)}>()")

    def nested(self, inputs, spell):
        """`spell` gives (type, value) for each output."""
        outer, self.lines = self.lines, []
        outputs = [f"{kind} {self.add(f'Identity({value})')}" for kind, value in spell()]
        inner, self.lines = self.lines, outer
        return f"{next(self.names)} ({inputs}) => ({', '.join(outputs)}) {{ {'  '.join(inner)} }}"

    def branch(self, condition, kind, then, otherwise):
        graphs = [self.nested("", lambda spell=spell: [(kind, spell())]) for spell in (then, otherwise)]
        return self.add(f"If<then_branch = {graphs[0]}, else_branch = {graphs[1]}>({condition})")

    def loop(self, kind, first, step):
        turn, goes_on, carried = (next(self.names) for _ in range(3))
        inputs = f"int64 {turn}, bool {goes_on}, {kind} {carried}"
        body = self.nested(inputs, lambda: [("bool", goes_on), (kind, step(carried, turn))])
        return self.add(f'Loop<body = {body}>(turns, "", {first})')

    def is_even(self, value):
        return self.add(f"Equal({self.add(f'Mod({value}, {self.integer(2)})')}, {self.integer(0)})")

    def model(self, inputs, outputs):
        declared = ", ".join(f"{kind} {self.add(f'Identity({value})')}" for kind, value in outputs)
        nodes = "\n".join(self.lines)
        return f'<ir_version: 10, opset_import: ["" : 21]> m ({inputs}) => ({declared}) {{\n{nodes}\n}}'


class Sequences(Graph):
    KIND = "seq(float[])"
    INPUTS = "float[n, 2] x, seq(float[?, 2]) given, optional(float[?, 2]) maybe, int64 at, int64 turns"

    def position(self):
        return self.pick("at", self.integer(self.pick(0, 1, -1, -2)))

    def item(self, turn=None):
        if turn and self.pick(True, False):
            end = self.add(f"Add({turn}, {self.integers(1)})")
            return self.add(f"Slice(x, {self.integers(0)}, {end})")
        if self.pick(True, False, False):
            is_there = self.add("OptionalHasElement(maybe)")
            return self.branch(
                is_there, "float[]", lambda: self.add("OptionalGetElement(maybe)"), lambda: "x"
            )
        return self.add(self.pick("Neg(x)", "Add(x, x)", "Concat<axis = 0>(x, x)", "Abs(x)"))

    def start(self):
        return self.pick(
            lambda: "given",
            lambda: self.add("SequenceEmpty()"),
            lambda: self.add(f"SequenceConstruct({self.item()}, {self.item()})"),
            lambda: self.add("SplitToSequence(x)"),
            lambda: self.add(f"SplitToSequence(x, {self.integer(2)})"),
            lambda: self.add(f"SplitToSequence(x, {self.add('Shape<end = 1>(x)')})"),
        )()

    def changed(self, sequence, turn=None, depth=0):
        def again(value=sequence, inner=turn):
            return self.changed(value, inner, depth + 1)

        def mapped():
            name = next(self.names)
            body = self.nested(f"float[?, 2] {name}", lambda: [("float[]", self.add(f"Mul({name}, {name})"))])
            return self.add(f"SequenceMap<body = {body}>({sequence})")

        def repeated():
            last = self.add(f"SequenceAt({sequence}, {self.integer(-1)})")
            return self.add(f"SequenceInsert({sequence}, {self.add(f'Neg({last})')})")

        simple = [
            lambda: self.add(f"SequenceInsert({sequence}, {self.item(turn)})"),
            lambda: self.add(f"SequenceInsert({sequence}, {self.item(turn)})"),
            lambda: self.add(f"SequenceInsert({sequence}, {self.item(turn)}, {self.position()})"),
            lambda: self.add(f"SequenceErase({sequence}, {self.position()})"),
            repeated,
        ]
        nested = [
            lambda: self.loop(self.KIND, sequence, again),
            lambda: self.branch(
                self.is_even(turn or "turns"), self.KIND, again, self.pick(again, lambda: sequence)
            ),
        ]
        return self.pick(*simple, *nested * (2 if depth < 2 else 0), *[mapped] * (depth == 0))()

    def text(self):
        sequence = self.start()
        for _ in range(self.pick(0, 1, 2, 3)):
            sequence = self.changed(sequence)
        end = self.pick(
            f"SequenceAt({sequence}, {self.position()})",
            f"ConcatFromSequence<axis = {self.pick(0, 1, -2)}>({sequence})",
            f"ConcatFromSequence<axis = {self.pick(0, 1, -1)}, new_axis = 1>({sequence})",
            "Abs(x)",
        )
        # ONNX Runtime joins an empty item to those of any shape, which ONNX forbids.
        self.fewest_rows = int(end.startswith("Concat"))
        length = self.add(f"SequenceLength({sequence})")
        return self.model(self.INPUTS, [(self.KIND, sequence), ("int64", length), ("float[]", self.add(end))])

    def feed(self):
        def rows():
            return self.random.integers(-3, 4, (self.pick(1, 1, 2, 2, 3, self.fewest_rows), 2)).astype(
                np.float32
            )

        feed = {"x": rows(), "given": [rows() for _ in range(self.pick(1, 2, 3))]}
        feed |= {"at": np.array(self.pick(0, 1, -1, 2)), "turns": np.array(self.pick(0, 1, 2, 3))}
        return feed | ({"maybe": rows()} if self.pick(True, False) else {})


class Ranks(Graph):
    def changed(self, x):
        def squeezed_if_one():
            size = self.add(f"Gather({self.add(f'Shape({x})')}, {self.integer(0)})")
            is_one = self.add(f"Equal({size}, {self.integer(1)})")
            return self.branch(
                is_one, "float[]", lambda: self.add(f"Squeeze({x}, {self.integers(0)})"), lambda: x
            )

        def widened_by_data():
            total, zero = self.add(f"ReduceSum<keepdims = 0>({x})"), self.add("Constant<value_float = 0.0>()")
            is_positive = self.add(f"Greater({total}, {zero})")
            return self.branch(
                is_positive, "float[]", lambda: self.add(f"Unsqueeze({x}, {self.integers(0)})"), lambda: x
            )

        def shaped_like_the_other():
            shape = self.add(f"Concat<axis = 0>({self.add('Shape(other)')}, {self.integers(-1)})")
            return self.add(f"Reshape({x}, {shape})")

        def appended_to():
            axis = self.pick(0, -1)
            return self.loop(
                "float[]",
                x,
                lambda whole, _: self.add(f"Concat<axis = {axis}>({whole}, {self.add(f'Neg({x})')})"),
            )

        def hits():
            flat = self.add(f"Reshape({self.add(f'Relu({x})')}, {self.integers(-1)})")
            positions = self.add(f"NonZero({flat})")
            return self.add(f"Cast<to = 1>({self.add(f'Squeeze({positions})')})")

        return self.pick(
            lambda: self.add(f"Squeeze({x})"),
            lambda: self.add(f"Transpose({x})"),
            lambda: self.add(f"Add({x}, {x})"),
            lambda: self.add(f"ReduceSum({x})"),
            lambda: self.add(f"Concat<axis = 0>({self.add(f'Reshape({x}, {self.integers(-1)})')}, other)"),
            squeezed_if_one,
            widened_by_data,
            shaped_like_the_other,
            appended_to,
            hits,
        )()

    def text(self):
        self.declared = self.pick("[a, b]", "[a, a, 2]", "[?, 1, b]", "[]")
        x = "x"
        for _ in range(self.pick(1, 2, 3, 4)):
            x = self.changed(x)
        return self.model(f"float{self.declared} x, float[a] other, int64 turns", [("float[]", x)])

    def feed(self):
        axes = self.declared.strip("[]").split(", ") if self.declared != "[]" else "?" * self.pick(0, 1, 2, 3)
        shape = [int(axis) if axis.isdigit() else self.pick(1, 1, 2, 3) for axis in axes]
        x, other = (
            np.asarray(self.random.integers(-2, 3, one), np.float32) for one in (shape, [self.pick(0, 1, 2)])
        )
        return {"x": x, "other": other, "turns": np.array(self.pick(0, 1, 3))}


class Generated(NamedTuple):
    graph: Graph
    text: str
    model: onnx.ModelProto


def generate(seed):
    graph = (Sequences, Ranks)[seed % 2](seed)
    text = graph.text()
    return Generated(graph, text, onnx.parser.parse_model(text))


def assert_equal(actual, expected):
    if isinstance(expected, list):
        for one, other in zip(actual, expected, strict=True):
            assert_equal(one, other)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def compare(seed):
    """Gives the number of runs that ONNX Runtime could make."""
    graph, text, proto = generate(seed)
    model = proto.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        peer = onnxruntime.InferenceSession(model, options)
    except REFUSALS:
        return 0
    session, count = None, 0
    for _ in range(RUNS):
        feed = graph.feed()
        try:
            # tilefuse refuses a loop whose body is invalid even if it takes no turn.
            peer.run(None, feed | {"turns": np.array(max(feed["turns"], 1))})
            expected = peer.run(None, feed)
        except REFUSALS:
            continue
        try:
            session = session or tilefuse.InferenceSession(model, options)
            assert_equal(session.run(None, feed), expected)
        except (AssertionError, ValueError, tilefuse.Error) as error:
            raise AssertionError(f"seed {seed}: {error}\n{text}\n{feed}") from None
        count += 1
    return count


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(sum(map(compare, range(first, first + count))), "runs agree")
