"""Serves a restored machine's page faults from a file: fault_handler.py SOCKET MEMORY."""

import ctypes
import fcntl
import json
import mmap
import os
import select
import socket
import struct
import sys

UFFDIO_COPY = 0xC028AA03
PAGE_FAULT = 0x12
SMALLEST_COPY = 2 << 20

listener = socket.socket(socket.AF_UNIX)
listener.bind(sys.argv[1])
listener.listen()
with open(sys.argv[2], "rb") as file:
    memory = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE)
base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
monitor, _ = listener.accept()
message, (faults,), _, _ = socket.recv_fds(monitor, 4096, 1)
(region,) = json.loads(message)

served = set()
while monitor not in select.select([faults, monitor], [], [])[0]:
    event, address = struct.unpack("B15xQ8x", os.read(faults, 32))
    offset = (address - region["base_host_virt_addr"]) // SMALLEST_COPY * SMALLEST_COPY
    if event == PAGE_FAULT and offset not in served:
        served.add(offset)
        target, source = region["base_host_virt_addr"] + offset, base + region["offset"] + offset
        fcntl.ioctl(faults, UFFDIO_COPY, struct.pack("5Q", target, source, SMALLEST_COPY, 0, 0))
