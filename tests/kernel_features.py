"""Runs in a guest, and tries each kernel feature that ordinary software relies on."""

import ctypes
import fcntl
import mmap
import os
import select
import socket
import threading
from pathlib import Path

LIBC = ctypes.CDLL(None)
IN_CREATE = 0x100


def threads_and_futexes():
    done = threading.Event()
    threading.Thread(target=done.set).start()
    return done.wait()


def epoll_and_eventfd():
    poller = select.epoll()
    poller.register(os.eventfd(1))
    return poller.poll()


def inotify():
    watcher = LIBC.inotify_init()
    LIBC.inotify_add_watch(watcher, b"/tmp", IN_CREATE)
    Path("/tmp/watched").touch()
    return b"watched" in os.read(watcher, 4096)


def ptys():
    master, slave = os.openpty()
    os.write(master, b"typed\n")
    return os.read(slave, 64) == b"typed\n"


def shared_memory():
    file = os.open("/dev/shm/shared", os.O_CREAT | os.O_RDWR)
    os.ftruncate(file, 4096)
    mmap.mmap(file, 4096)[0] = 7
    return mmap.mmap(file, 4096)[0] == 7 and LIBC.shmget(0, 4096, 0o600) >= 0


def file_locks():
    first, second = (os.open("/tmp/lock", os.O_CREAT | os.O_RDWR) for _ in range(2))
    fcntl.lockf(first, fcntl.LOCK_EX)
    fcntl.flock(first, fcntl.LOCK_EX)
    return LIBC.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB) == -1


def loopback_tcp():
    def carries(family, host):
        server = socket.create_server((host, 0), family=family)
        client = socket.create_connection(server.getsockname()[:2])
        client.send(b"x")
        return server.accept()[0].recv(1) == b"x"

    return carries(socket.AF_INET, "127.0.0.1") and carries(socket.AF_INET6, "::1")


def seccomp_filters():
    return "Seccomp_filters:" in Path("/proc/self/status").read_text()


def cgroup_v2():
    controllers = Path("/sys/fs/cgroup/cgroup.controllers").read_text().split()
    return {"cpu", "memory", "pids"} <= set(controllers)


def missing():
    features = [
        threads_and_futexes,
        epoll_and_eventfd,
        inotify,
        ptys,
        shared_memory,
        file_locks,
        loopback_tcp,
        seccomp_filters,
        cgroup_v2,
    ]
    return [feature.__name__ for feature in features if not feature()]
