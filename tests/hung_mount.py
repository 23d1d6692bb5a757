"""Mounts a FUSE file system that never answers, as when an NFS server is away.

Usage: hung_mount.py FOLDER [unkillable]

A process that waits for it can be killed. With `unkillable` it takes each request first, and the
kernel then keeps the process in uninterruptible sleep. The waits end with this program.
"""

import ctypes
import os
import signal
import struct
import sys

LARGEST_REQUEST = 1 << 20


def main():
    folder, *options = sys.argv[1:]
    device = os.open("/dev/fuse", os.O_RDWR)
    settings = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other"
    assert ctypes.CDLL(None).mount(b"hung", folder.encode(), b"fuse", 0, settings.encode()) == 0
    print("mounted", flush=True)
    if not options:
        signal.pause()
    # The first request is FUSE_INIT. The answer is a header and a `fuse_init_out` for version 7.23.
    _, _, request_id = struct.unpack_from("=IIQ", os.read(device, LARGEST_REQUEST))
    body = struct.pack("=II", 7, 23).ljust(64, b"\0")
    os.write(device, struct.pack("=IiQ", 16 + len(body), 0, request_id) + body)
    while True:
        os.read(device, LARGEST_REQUEST)


if __name__ == "__main__":
    main()
