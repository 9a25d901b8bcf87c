"""Puts a case to the command, and shrinks one that fails."""

import json
import re
import subprocess

import onnx
from onnx import helper, numpy_helper

from tests.differential.builder import Case
from tests.differential.oracle import Oracle
from tests.differential.patterns import generate


class WrongError(Exception):
    pass


def save(case, folder):
    """Gives the flags for its inputs."""
    onnx.save(case.model, folder / "model.onnx")
    for name, array in case.inputs.items():
        onnx.save_tensor(numpy_helper.from_array(array), folder / f"{name}.pb")
    return [f"--input={name}={name}.pb" for name in case.inputs]


def check_fusions(case, steps):
    for one in case.expectations:
        texts = [
            " ".join([f"{step['op']} {step['attributes']}", *step["nodes"], ""])
            for step in steps
            if one.node in step["nodes"]
        ]
        # A function is spelled with its arguments in a program, and without them as a step of its own.
        signs = [one.sign, f"function={one.sign[:-1]} "] if one.sign.endswith("(") else [one.sign + " "]
        if any(sign in text for sign in signs for text in texts) != one.holds:
            raise WrongError(f"{one.node} should{'' if one.holds else ' not'} fuse as {one.sign}: {texts}")


def complaint_about(case, command, folder, compiling=()):
    """None if the fused plan, the unfused one and the reference all agree with the oracle."""

    def call(*words):
        result = subprocess.run(
            [command, *words], cwd=folder, capture_output=True, text=True, timeout=120, check=False
        )
        if result.returncode != 0:
            raise WrongError(f"{words[0]} ends with status {result.returncode}: {result.stderr}")
        return result.stdout

    oracle = Oracle(case)
    running = [*save(case, folder), f"--ranks={case.ranks}", "-o", ".", "--format=pb"]
    try:
        for flags in compiling, [*compiling, "--no-fuse"], ["--reference"]:
            call("run", "model.onnx", *running, *flags)
            for position, output in enumerate(case.model.graph.output):
                actual = numpy_helper.to_array(onnx.load_tensor(folder / f"output_{position}.pb"))
                if objection := oracle.objection(output.name, actual):
                    raise WrongError(" ".join([*flags, objection]))
        check_fusions(case, json.loads(call("inspect", "model.onnx", "--json"))["steps"])
    except WrongError as error:
        return str(error)
    return None


def part_of(case, outputs, given):
    """What the outputs need, with the values in `given` as further inputs."""
    graph, needed, nodes = case.model.graph, set(outputs), []
    for node in reversed(graph.node):
        if node.output[0] in needed - given.keys():
            nodes.insert(0, node)
            needed.update(node.input)
    declared = [value for value in graph.input if value.name in needed] + [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in given.items()
        if name in needed
    ]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    part = helper.make_graph(
        nodes, graph.name, declared, results, [one for one in graph.initializer if one.name in needed]
    )
    model = helper.make_model(part, ir_version=case.model.ir_version, opset_imports=case.model.opset_import)
    return Case(
        model, {name: array for name, array in (case.inputs | given).items() if name in needed}, case.ranks
    )


def smaller_than(case):
    graph, values = case.model.graph, Oracle(case).values
    outputs = [output.name for output in graph.output]
    inner = [node.output[0] for node in graph.node if node.output[0] not in outputs]
    for output in outputs:
        rest = [other for other in outputs if other != output]
        for kept in [rest] * bool(rest) + [[*rest, name] for name in inner]:
            yield part_of(case, kept, {})
    for name in reversed(inner):
        yield part_of(case, outputs, {name: values[name]})


def shrunk(case, fails):
    """Drops outputs, moves them up, and turns inner values into inputs, while the case still fails."""

    def size(one):
        return len(one.model.graph.node) + len(one.model.graph.output)

    while smaller := next((one for one in smaller_than(case) if size(one) < size(case) and fails(one)), None):
        case = smaller
    return case


def summary_of(graph):
    """In ONNX's text syntax, without the elements of the weights."""
    return re.sub(r" =  ?\{[^}]{40,}\}", "", onnx.printer.to_text(graph))


def verdict_on(case, command, folder, compiling=()):
    """None, or the complaint with the smallest model that earns one, which is left in the folder."""
    if not complaint_about(case, command, folder, compiling):
        return None
    small = shrunk(case, lambda one: complaint_about(one, command, folder, compiling))
    return f"{complaint_about(small, command, folder, compiling)}\n{summary_of(small.model.graph)}"


def joined(cases):
    """Side by side in one model. They must have one number of ranks."""
    whole = Case(onnx.ModelProto(), {}, cases[0].ranks)
    for case in cases:
        whole.model.MergeFrom(case.model)
        whole.inputs |= case.inputs
        whole.expectations += case.expectations
    del whole.model.opset_import[len(cases[0].model.opset_import) :]
    return whole


def verdicts_on(seeds, command, folder, compiling=()):
    """Starting a process takes longer than a case, so cases go together until something fails."""
    cases, verdicts = {seed: generate(seed) for seed in seeds}, []
    for ranks in {case.ranks for case in cases.values()}:
        group = {seed: case for seed, case in cases.items() if case.ranks == ranks}
        together = joined([*group.values()])
        if complaint := complaint_about(together, command, folder, compiling):
            each = {seed: verdict_on(case, command, folder, compiling) for seed, case in group.items()}
            found = [f"Seed {seed}: {verdict}" for seed, verdict in each.items() if verdict]
            verdicts += found or [f"Seeds {[*group]}, only together: {complaint}"]
    return verdicts
