"""Searches the given files with patterns of many kinds, and prints a checksum."""

import importlib
import sys
import zlib
from pathlib import Path

PATTERNS = [
    r"\b(\w+)\s*=\s*(?:self\.)?\1\b",
    r"\((?:[^()]++|(?R))*\)",
    r"(?i)(?<![\w.])(?:error|exception|fail\w*)s?\b",
    r"(?m)^\s*def (?P<name>\p{L}\w*)\(.*?\):$",
    r"(?:return){e<=1}",
    r"(['\"])(?:\\.|(?!\1).)*\1",
]

# It comes from the wheel under test, which the type checker does not have.
regex = importlib.import_module("regex")
checksum = 0
for name in sys.argv[1:]:
    text = Path(name).read_text(encoding="utf-8")
    for pattern in 2 * PATTERNS:
        checksum = zlib.crc32(regex.sub(pattern, r"<\g<0>>", text).encode(), checksum)
print(checksum)
