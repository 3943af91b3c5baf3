"""Hosts on one machine: network namespaces that share a switch, and have no route to anything else."""

import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack

from servers import program, skip_or_fail

SUBNET = "192.0.2"  # reserved for examples
SWITCH_ADDRESS = f"{SUBNET}.1"
# Keeps a namespace alive until its input closes. It answers each byte with a new socket of that namespace.
KEEPER = """
import socket
line = socket.socket(fileno=0)
while line.recv(1):
    with socket.socket() as new:
        socket.send_fds(line, [b"."], [new.fileno()])
"""


# Starts a command that sees only its own processes. The shell is their init process, which reaps orphans.
WITH_OWN_PROCESSES = ["unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-c", '"$@"; exit', "init"]


def entering(pid):
    """Return the start of a command that runs in the namespaces of the process `pid`."""
    return ["nsenter", f"--target={pid}", "--preserve-credentials", "--user", "--net", "--uts", "--mount"]


class Namespace:
    """The namespaces that the command `unshare` creates. They last until `stack` closes or this process dies."""

    def __init__(self, stack, unshare):
        self._line, far_end = socket.socketpair()
        self._asking = threading.Lock()
        with far_end:
            keeper = subprocess.Popen([*unshare, sys.executable, "-I", "-S", "-c", KEEPER], stdin=far_end)
        stack.enter_context(keeper)
        stack.enter_context(self._line)
        self.pid = keeper.pid
        self.enter = entering(self.pid)
        try:
            self.new_socket().close()  # once that works, the namespaces exist
        except (OSError, ValueError):
            skip_or_fail("unshare cannot make a network namespace")
        self.run("ip link set lo up")

    def new_socket(self):
        """Return a TCP socket that belongs to this namespace, for this process to use."""
        with self._asking:
            self._line.sendall(b".")
            _, (descriptor,), _, _ = socket.recv_fds(self._line, 1, 1)
        return socket.socket(fileno=descriptor)

    def run(self, script):
        """Run a shell script here."""
        subprocess.run([*self.enter, "sh", "-ec", script], check=True)


class Network:
    """A switch, with the servers that the hosts may use. `names` are the host names of those servers."""

    def __init__(self, stack: ExitStack, names):
        program("ip")
        self._stack = stack
        self._names = names
        self._hosts = 0
        # Each host has its own folder at this path. It is short, because Ray puts Unix sockets there.
        self.temporary_folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="host"))
        self.switch = Namespace(stack, ["unshare", "--map-root-user", "--net", "--uts", "--mount"])
        self.switch.run(
            f"""
            ip link add name switch address 02:00:00:00:00:01 type bridge
            ip address add {SWITCH_ADDRESS}/24 dev switch
            ip link set switch up
            """
        )

    def listen(self, port):
        """Return a socket that listens at the switch's address."""
        listener = self.switch.new_socket()
        listener.bind((SWITCH_ADDRESS, port))
        listener.listen(128)
        return listener

    def add_host(self, name, folder):
        """Return a new host, whose own files are in `folder`. As on Debian, its `name` resolves to 127.0.1.1."""
        self._hosts += 1
        host = Namespace(self._stack, [*self.switch.enter, "unshare", "--net", "--uts", "--mount"])
        host.name = name
        host.address = f"{SUBNET}.{self._hosts + 1}"
        (folder / "tmp").mkdir()
        (folder / "hosts").write_text(
            f"127.0.0.1 localhost\n127.0.1.1 {name}\n{SWITCH_ADDRESS} {' '.join(self._names)}\n"
        )
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")  # no name server
        self.switch.run(
            f"ip link add name {name} type veth peer name eth0 netns {host.pid}; ip link set {name} master switch up"
        )
        host.run(
            f"""
            hostname {name}
            mount --bind "{folder}/hosts" /etc/hosts
            mount --bind "{folder}/nsswitch.conf" /etc/nsswitch.conf
            mount --bind "{folder}/tmp" "{self.temporary_folder}"
            ip address add {host.address}/24 dev eth0
            ip link set eth0 up
            """
        )
        return host

    def cut_link(self, host):
        """Drop all packets to and from `host`. Neither it nor any other host is told."""
        self.switch.run(f"ip link set {host.name} nomaster")
