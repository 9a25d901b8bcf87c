"""Puts cases to ONNX Runtime with and without the plugin. Whatever the host answers alone, it must with it.

./dev exec python -m tests.differential.hosted variants 0 200
"""

import argparse
import ctypes
import json
import multiprocessing
import resource
import signal
import sys
from collections import Counter
from functools import partial

import numpy as np
import onnxruntime
import tilefuse

from bench.workers.timing import memory_bytes
from tests.differential import variants
from tests.differential.oracle import Oracle
from tests.differential.patterns import generate
from tests.differential.trial import summary_of

NAME = "TilefuseExecutionProvider"
# They round a float to a code, so its own rounding may change that by one.
QUANTIZERS = {"DynamicQuantizeLinear", "QuantizeLinear"}
LARGEST_OUTPUT = 2**22
M_PERTURB = -6  # Has glibc fill the memory that it hands out.


def answer(case, devices=None):
    """The outputs, and whether tilefuse has taken a node."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    # The later levels lower the precision of some products, and never see the nodes that tilefuse takes.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    if devices:
        options.add_provider_for_devices(devices, {"threads": "1", "take_all": "1"})
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = onnxruntime.InferenceSession(case.model.SerializeToString(), options, enable_fallback=False)
    is_taken = devices and any(part.ep_name == NAME for part in session.get_provider_graph_assignment_info())
    return session.run(None, case.inputs), is_taken


def difference(case, actual, expected):
    """None if they differ only by rounding, which is taken relative to the largest value at hand."""
    if not isinstance(expected, np.ndarray):
        return None
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
    if expected.dtype.kind == "f":
        is_half = any(array.dtype == np.float16 for array in [expected, *case.inputs.values()])
        share = 1e-2 if is_half else 1e-4
        largest = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0.1)
        is_right = np.isclose(
            actual.astype(float), expected.astype(float), 0, share * largest, equal_nan=True
        )
    elif any(node.op_type in QUANTIZERS for node in case.model.graph.node):
        is_right = np.abs(actual.astype(int) - expected) <= 1
    else:
        is_right = np.asarray(actual == expected)
    if is_right.all():
        return None
    index = tuple(map(int, np.argwhere(~is_right)[0]))
    return f"{actual[index]} at {list(index)}, not {expected[index]}"


def complaint_about(case, actual, expected):
    for output, one, other in zip(case.model.graph.output, actual, expected, strict=True):
        if found := difference(case, one, other):
            return f"{output.name} is {found}"
    return None


def complaint_about_graph(case, actual, expected):
    """A long graph may amplify rounding, and its oracle knows by how much."""
    if not complaint_about(case, actual, expected):
        return None
    oracle, names = Oracle(case), [output.name for output in case.model.graph.output]
    oracle.shadows = [
        {name: shadow[name] - oracle.values[name] + one for name, one in zip(names, expected)}
        for shadow in oracle.shadows
    ]
    oracle.values = dict(zip(names, expected))
    return next(filter(None, map(oracle.objection, names, actual)), None)


def is_undefined(case):
    """Whether the host's own answer holds memory that it never wrote."""
    answers = []
    for filling in 0x55, 0xCC:
        ctypes.CDLL(None).mallopt(M_PERTURB, filling)
        answers.append([np.asarray(output).tobytes() for output in answer(case)[0]])
    ctypes.CDLL(None).mallopt(M_PERTURB, 0)
    return answers[0] != answers[1]


def outcome_of(case, expected, devices, judge):
    try:
        actual, is_taken = answer(case, devices)
    except Exception as error:
        return f"it fails: {error}"
    if not is_taken:
        return "left"
    with np.errstate(all="ignore"):
        complaint = judge(case, actual, expected)
    return "taken" if not complaint else "invalid" if is_undefined(case) else complaint


def try_cases(cases, judge, report):
    """Reports on each case twice: before the plugin has its turn, and after."""
    room = memory_bytes("VmSize") + 2**30  # A variant may ask for a tensor of any size.
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    onnxruntime.set_default_logger_severity(4)
    onnxruntime.register_execution_provider_library("tilefuse", tilefuse.ort_plugin_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == NAME]
    for make in cases:
        signal.alarm(60)
        case = make()
        try:
            expected, _ = answer(case)
        except Exception:
            expected = None
        if expected is None or any(np.size(output) > LARGEST_OUTPUT for output in expected):
            report.send("invalid")
        else:
            report.send(None)
            report.send(outcome_of(case, expected, devices, judge))


def outcomes_of(cases, judge):
    """For each, "invalid", "left", "taken" or a complaint. The host may crash, so they run in a child."""
    outcomes = []
    while len(outcomes) < len(cases):
        reader, writer = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(
            target=try_cases, args=(cases[len(outcomes) :], judge, writer)
        )
        child.start()
        writer.close()
        if_it_ends = "invalid"
        try:
            while len(outcomes) < len(cases):
                outcome = reader.recv()
                if_it_ends = "invalid" if outcome else "it ends the process"
                outcomes += [outcome] if outcome else []
        except EOFError:
            outcomes.append(if_it_ends)
        child.join()
    return outcomes


def node_tests(seeds, _):
    """Seed 0 is each test as it is, 1 makes its sizes symbolic, and 2 makes its later inputs constants."""
    for case in variants.node_tests():
        for seed in seeds:
            constants = list(case.inputs)[1:] if seed & 2 else []
            yield (
                case.model.graph.name,
                seed,
                partial(variants.declared, case.model, case.inputs, constants, seed & 1),
            )


def variants_of_nodes(seeds, operators):
    for operator in operators or variants.cases_by_operator():
        for seed in seeds:
            yield operator, seed, partial(variants.variant, operator, seed)


def graphs(seeds, _):
    for seed in seeds:
        yield "graph", seed, partial(generate, seed)


SOURCES = {"nodes": node_tests, "variants": variants_of_nodes, "graphs": graphs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=SOURCES)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("operators", nargs="*", help="for variants; by default all")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.count)
    trials = list(SOURCES[arguments.source](seeds, arguments.operators))
    judge = complaint_about_graph if arguments.source == "graphs" else complaint_about
    totals = Counter()
    for (subject, seed, make), outcome in zip(trials, outcomes_of([make for *_, make in trials], judge)):
        is_wrong = outcome not in ("invalid", "left", "taken")
        totals["wrong" if is_wrong else outcome] += 1
        if is_wrong:
            print(f"{subject}, seed {seed}: {outcome}\n{summary_of(make().model.graph)}", file=sys.stderr)
    print(json.dumps(totals))
    sys.exit(totals["wrong"] > 0)


if __name__ == "__main__":
    main()
