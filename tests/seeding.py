"""Seeds for made-up pictures. Each file gets its own, since identical ones are kept out of training."""

import zlib
from pathlib import Path


def seed_of(path):
    path = Path(path)
    return zlib.crc32((path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix().encode())
