"""The tables of sharded layers and of all-reduces."""

from __future__ import annotations

from functools import partial

from bench.comparison import Comparison
from bench.ranks import AllReduceProbe, Launcher, OneHost, OneRank, TwoHosts, TwoRanks, rate_to_match
from bench.report import columns
from bench.tables.table import FLOAT32, Columns, Table
from bench.workloads.collectives import all_reduce, mlp, product

# Open MPI's own choice of algorithm is not always its fastest.
FORCED_ALGORITHM = "--mca coll ^han --mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm"
MPI_ALGORITHMS = {
    "default": "",
    "recursive doubling": f"{FORCED_ALGORITHM} recursive_doubling",
    "ring": f"{FORCED_ALGORITHM} ring",
}


def tensor_parallel() -> Table:
    rows = []
    for height, threads, name in (
        (128, 1, "128 rows, 2 ranks against 1 thread"),
        (1, 2, "one row, 2 ranks against 2 threads"),
    ):
        recipe = partial(mlp, height, 2048, 8192)
        ours, peer = (
            TwoRanks(recipe, FLOAT32, "--tensor-parallel 2"),
            OneRank(recipe, FLOAT32, threads=threads),
        )
        rows.append(Comparison(f"MLP 2048-8192-2048, {name}", ours, {"": peer}))
    extra: Columns = {"Share that each rank reads": columns.share_read}
    return Table("Tensor parallelism, on MPI ranks of one thread", "One rank", rows, extra, seconds=0.6)


def overlap() -> Table:
    m, k, n = 512, 2048, 2048
    # On two ranks as well, since busy cores may slow each other.
    compute = TwoRanks(partial(product, m, k, n), FLOAT32, launcher=TwoHosts())
    rate = partial(rate_to_match, compute)
    on_link = partial(TwoRanks, tolerance=FLOAT32, launcher=TwoHosts(rate))
    recipe, transfer = partial(product, m, k, n, summed=True), on_link(partial(all_reduce, m * n))
    row = Comparison(
        f"matmul + all-reduce, {m}x{k}x{n}, 2 ranks on a slow link",
        on_link(recipe),
        {"": on_link(recipe, flags="--no-fuse")},
        [compute, transfer],
    )
    extra: Columns = {
        "Matmul alone": partial(columns.typical_figure, contender=compute),
        "All-reduce alone": partial(columns.typical_figure, contender=transfer),
        "Link": partial(columns.link_rate, rate),
    }
    return Table("Transfer that overlaps compute", "`--no-fuse`", [row], extra, seconds=1)


def all_reduces() -> Table:
    def row(name: str, size: int, launcher: Launcher) -> Comparison:
        ours = TwoRanks(partial(all_reduce, size // 4), FLOAT32, launcher=launcher, replay=True)
        peers = {
            setting: AllReduceProbe(size, launcher, options) for setting, options in MPI_ALGORITHMS.items()
        }
        return Comparison(f"replayed all-reduce, {name}", ours, peers)

    rows = [
        row("4 KB, 2 ranks on one host", 4 << 10, OneHost()),
        row("4 KB, 2 ranks over TCP", 4 << 10, TwoHosts()),
        row("16 MB, 2 ranks over TCP", 16 << 20, TwoHosts()),
    ]
    return Table(
        "All-reduce of float32", "`MPI_Allreduce` at its best", rows, {"Throughput": columns.throughput}
    )
