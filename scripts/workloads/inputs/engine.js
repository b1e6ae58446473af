// Exercises a JavaScript engine's parser, compilers, collector and bindings, and prints a checksum.
// Usage: node engine.js SEED ROUNDS
const crypto = require("node:crypto");
const v8 = require("node:v8");
const vm = require("node:vm");
const zlib = require("node:zlib");
const { Worker, isMainThread, parentPort, workerData } = require("node:worker_threads");

function work(seed, rounds) {
  const pick = (bound) => (seed = (seed * 48271) % 2147483647) % bound;
  const hash = crypto.createHash("sha256");
  for (let round = 0; round < rounds; round++) {
    const rows = Array.from({ length: 300 }, (_, id) => ({ id, [`key${pick(20)}`]: pick(1e6) / 7, name: `n${pick(999)}` }));
    const text = JSON.stringify(rows.sort((a, b) => a.name.localeCompare(b.name, "en")));
    hash.update(zlib.inflateSync(zlib.deflateSync(text)));
    hash.update(JSON.stringify(v8.deserialize(v8.serialize(JSON.parse(text)))));
    hash.update(text.replace(new RegExp(`"n(\\d*${pick(10)})"`, "g"), (_, digits) => BigInt(digits) ** 20n));
    const source = `(n) => { let x = ${pick(99)}; while (n--) x = (x * ${pick(99)} + n) | 0; if (x & 1) throw new RangeError(x); return x; }`;
    try {
      hash.update(String(vm.runInThisContext(source)(50000)));
    } catch (error) {
      hash.update(error.stack.split("\n").find((line) => line.startsWith("RangeError")));
    }
  }
  return hash.digest("hex");
}

if (isMainThread) {
  const [seed, rounds] = process.argv.slice(2).map(Number);
  new Worker(__filename, { workerData: [seed + 1, rounds >> 2] }).on("message", console.log);
  console.log(work(seed, rounds));
} else {
  parentPort.postMessage(work(...workerData));
}
