"""What the kernel says of a file, as evidence that it is the very file that was seen before."""

import os
import time
from pathlib import Path

_SECOND = 10**9
# These report the modification time, or the time of the image's build, as the change time.
_IMAGES = ("squashfs", "erofs", "iso9660", "udf", "cramfs", "romfs", "vfat", "exfat")
# These may round a real change time. Elsewhere a whole second is the sign of an image behind an overlay or FUSE.
_SERVERS = ("lustre", "beegfs", "nfs", "nfs4", "cifs")
# File times come from a coarse clock, which may lag by this many seconds.
_TICK = 0.02


def has_real_change_time(stat: os.stat_result) -> bool:
    """No copy, archive or `touch` can set a change time, but some file systems only make one up."""
    kind = _file_system(stat.st_dev)
    return kind not in _IMAGES and (stat.st_ctime_ns % _SECOND != 0 or kind in _SERVERS)


def inode_state(path: Path) -> str | None:
    """A text that changes with any edit or copy, and is the same on every host that mounts the file.

    It is None where the file system keeps no real change time.
    """
    if not has_real_change_time(stat := path.stat()):
        return None
    # A second edit would not show while the clock still gives the time of the first.
    resolution = _TICK if stat.st_ctime_ns % _SECOND else 1 + _TICK
    if 0 < (remaining := stat.st_ctime + resolution - time.time()) <= resolution:
        time.sleep(remaining)
        stat = path.stat()
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _file_system(device: int) -> str:
    number = f"{os.major(device)}:{os.minor(device)}"
    for mount in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).split("\n"):
        if mount.split(" ")[2:3] == [number]:
            return mount.partition(" - ")[2].split(" ")[0]
    return ""
