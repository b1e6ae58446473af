"""Exercises the interpreter through pure-Python parts of the standard library."""

import ast
import difflib
import fractions
import inspect
import io
import json
import pickle
import pprint
import sys
import textwrap
import tokenize
import zlib

MODULES = {
    "train": "argparse calendar configparser datetime gettext smtplib zipfile",
    "measure": "dataclasses doctest ftplib imaplib ipaddress mailbox pathlib statistics tarfile typing",
}

checksum = 0
for name in MODULES[sys.argv[1]].split():
    source = inspect.getsource(__import__(name))
    tree = ast.parse(source)
    text = ast.unparse(tree)
    tokens = [(t.type, t.string) for t in tokenize.generate_tokens(io.StringIO(source).readline)]
    assert pickle._loads(pickle._dumps(tokens)) == tokens  # type: ignore[attr-defined]
    results = [
        ast.dump(tree, indent=1),
        json.dumps(tokens, indent=1),
        pprint.pformat(tokens[:3000]),
        textwrap.fill(text, 60),
        "".join(difflib.unified_diff(source.splitlines(), text.splitlines())),
        str(sum(fractions.Fraction(len(s), 1 + kind % 7) for kind, s in tokens)),
    ]
    for result in results:
        checksum = zlib.crc32(result.encode(), checksum)
print(checksum)
