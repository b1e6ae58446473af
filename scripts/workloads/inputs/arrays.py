"""Works on many small arrays, and prints a checksum. The arguments are a seed and the number of rounds."""

import importlib
import sys
import zlib

# It comes from the wheel under test, which the type checker does not have.
np = importlib.import_module("numpy")
seed, rounds = map(int, sys.argv[1:])
random, checksum = np.random.default_rng(seed), 0
for _ in range(rounds):
    size = int(random.integers(3, 8 * seed))
    table = random.normal(size=(size, size + 1))
    keys = random.integers(0, 9, size)
    results = [
        np.where(table > 0, table, -2 * table).mean(axis=0),
        np.concatenate([np.sort(table[0]), table[np.argsort(keys, kind="stable"), 1]]).cumsum(),
        np.linalg.solve(table @ table.T + np.eye(size), keys.astype(np.float32)),
        np.unique(keys, return_counts=True)[1],
        np.abs(np.fft.rfft(table[:, ::2], axis=0)).max(axis=1),
        np.einsum("ij,i->j", table, keys).clip(-1, 1).round(3),
    ]
    for result in results:
        checksum = zlib.crc32(result.tobytes(), checksum)
print(checksum)
