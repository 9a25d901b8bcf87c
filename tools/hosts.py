"""Several hosts on one machine, for running Open MPI over TCP. Each is a network namespace.

Their names, the bridge that joins them, their processes and their temporary files all live inside one more
set of namespaces, which has no way out to the machine's network. The kernel removes the lot when that set's
first process ends, and it ends when this process closes a pipe or dies.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from pathlib import Path

PACKAGES = {"iproute2": ["ip", "tc"], "util-linux": ["unshare", "nsenter", "taskset"]}
# A link saves up this much while it is idle, and then sends it at once, so it is small next to a message.
# Below TCP's 64 kB, the ranks' cores would have to cut up each packet, which is a network card's work.
BURST_BYTES = 128 << 10

# `/run/on HOST COMMAND…` runs a command on a host. Open MPI tells nodes apart by their host names.
# `/run/agent` stands in for ssh, which hands its words to a shell.
SCRIPTS = """
cat > /run/on << 'END'
#!/bin/sh
exec ip netns exec "$1" unshare --uts taskset --cpu-list "$(cat "/run/$1.cpus")" \\
    sh -c 'hostname "$0" && exec "$@"' "$@"
END
cat > /run/agent << 'END'
#!/bin/sh
host=$1
shift
exec /run/on "$host" sh -c "$*"
END
chmod +x /run/on /run/agent
"""

MPI_SETTINGS = [
    # Left to itself, Open MPI may choose a transport that goes around the link.
    "OMPI_MCA_pml=ob1",
    "OMPI_MCA_btl=self,sm,tcp",
    "PRTE_MCA_plm_ssh_agent=/run/agent",
    # Its files are named after hosts and process numbers, which repeat from one set of hosts to the next.
    "OMPI_MCA_btl_sm_backing_directory=/run",
    "TMPDIR=/run",
]


class HostsUnavailableError(Exception):
    """The machine lacks a tool, or does not let this user make the namespaces."""


class Hosts:
    """A context manager. Each host has its own share of the CPUs, and sends at most `bits_per_second`."""

    def __init__(self, count: int, bits_per_second: float | None = None) -> None:
        self.names = [f"host{index}" for index in range(count)]
        self.bits_per_second = bits_per_second
        # Often only root has these folders on PATH.
        self._path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])
        self._is_root = os.geteuid() == 0

    def __enter__(self) -> Hosts:
        for package, tools in PACKAGES.items():
            if missing := [tool for tool in tools if not shutil.which(tool, path=self._path)]:
                raise HostsUnavailableError(f"{missing[0]} is missing: install {package}")
        self._start_holder()
        try:
            self._connect_hosts()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._holder.communicate()

    def mpirun(self, ranks_per_host: int) -> list[str]:
        """The start of a command, to which a program is added. That runs in the current folder."""
        slots = ",".join(f"{name}:{ranks_per_host}" for name in self.names)
        # Every host would bind its first rank to the same core.
        options = ["--allow-run-as-root", "--bind-to", "none", "--host", slots]
        if len(self.names) * ranks_per_host > len(os.sched_getaffinity(0)):
            # Otherwise a rank spins on the CPU that the one it waits for needs.
            options += ["--mca", "mpi_yield_when_idle", "1"]
        return self._inside("env", *MPI_SETTINGS, "/run/on", self.names[0], "mpirun", *options)

    def bytes_sent(self) -> list[int]:
        """By each host so far, headers included."""
        shows = (
            self._inside("ip", "-n", name, "-json", "-stats", "link", "show", "eth0") for name in self.names
        )
        return [json.loads(subprocess.check_output(show))[0]["stats64"]["tx"]["bytes"] for show in shows]

    def _start_holder(self) -> None:
        user = [] if self._is_root else ["--user", "--map-root-user"]
        unshare = ["unshare", *user, "--net", "--mount", "--pid", "--fork", "--mount-proc"]
        # `ip netns` keeps its names under /run.
        script = "mount -t tmpfs tmpfs /run && echo ready && exec cat"
        pipe = subprocess.PIPE
        self._holder = subprocess.Popen(
            [*unshare, "sh", "-c", script], stdin=pipe, stdout=pipe, stderr=pipe, text=True
        )
        assert self._holder.stdout
        if not self._holder.stdout.readline():
            raise HostsUnavailableError(
                f"namespaces may not be made: {self._holder.communicate()[1].strip()}"
            )

    def _inside(self, *command: str) -> list[str]:
        user = [] if self._is_root else ["--user", "--preserve-credentials"]
        # unshare itself stays outside the namespace of process numbers that it made.
        processes = f"--pid=/proc/{self._holder.pid}/ns/pid_for_children"
        nsenter = ["nsenter", f"--target={self._holder.pid}", *user, "--net", "--mount", processes]
        return [*nsenter, "env", f"--chdir={Path.cwd()}", f"PATH={self._path}", *command]

    def _connect_hosts(self) -> None:
        lines = [SCRIPTS, "ip link add switch up type bridge"]
        for index, name in enumerate(self.names):
            lines += [
                f"echo {','.join(map(str, self._cpus(index)))} > /run/{name}.cpus",
                f"ip netns add {name}",
                f"ip link add {name} up master switch type veth peer name eth0 netns {name}",
                f"ip -n {name} address add 10.0.0.{index + 1}/24 dev eth0",
                f"ip -n {name} link set eth0 up",
                f"ip -n {name} link set lo up",
            ]
            if self.bits_per_second:
                # The queue is long enough to drop nothing, so TCP keeps the link full.
                bucket = f"rate {self.bits_per_second:.0f}bit burst {BURST_BYTES} limit 64mb"
                lines.append(f"tc -n {name} qdisc add dev eth0 root tbf {bucket}")
        result = subprocess.run(self._inside("sh", "-ec", "\n".join(lines)), capture_output=True, text=True)
        if result.returncode:
            raise HostsUnavailableError(f"the hosts' network may not be made: {result.stderr.strip()}")

    def _cpus(self, index: int) -> list[int]:
        """Hosts share a CPU only if there are more hosts than CPUs."""
        cpus = sorted(os.sched_getaffinity(0))
        start, end = (len(cpus) * edge // len(self.names) for edge in (index, index + 1))
        return cpus[start : max(end, start + 1)]
