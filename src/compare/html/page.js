// Names come from the binaries, so nothing here builds markup from strings.

const { timing, binaries } = JSON.parse(document.getElementById("data").textContent);
// That of the binary on show.
let data;
const STATUSES = ["moved", "changed", "added", "removed", "unchanged"];
const PAGE_ROWS = 100;
const MAP_COLUMNS = 128;
const CELL_PIXELS = 9;
const RAMP = [[253, 224, 139], [252, 165, 74], [236, 96, 52], [190, 36, 72], [104, 16, 96]];
const darkness = matchMedia("(prefers-color-scheme: dark)");
// The hottest end is the one that stands out from the background.
const ramp = () => (darkness.matches ? RAMP.toReversed() : RAMP);

const find = (selector) => document.querySelector(selector);
const findAll = (selector) => [...document.querySelectorAll(selector)];
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const number = new Intl.NumberFormat("en").format;
const hex = (address) => `0x${address.toString(16)}`;

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function draw(parent, tag, attributes, text = "") {
  const shape = document.createElementNS(parent.namespaceURI, tag);
  Object.entries(attributes).forEach(([name, value]) => shape.setAttribute(name, value));
  shape.textContent = text;
  return parent.appendChild(shape);
}

function bytes(size) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${Number((size / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

function unpack(packet) {
  const text = atob(packet);
  const packed = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) packed[index] = text.charCodeAt(index);
  return new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// On a logarithmic scale over six powers of ten, since counts differ by that much.
function heatColour(weight, highest) {
  const span = Math.min(6, Math.log10(highest + 1));
  const position = Math.max(0, 1 + Math.log10(weight / highest) / span) * (RAMP.length - 1);
  const stop = Math.min(Math.floor(position), RAMP.length - 2);
  const [from, to] = ramp().slice(stop);
  return `rgb(${from.map((low, channel) => low + (to[channel] - low) * (position - stop))})`;
}

function showInterval({ samples, interval: [low, middle, high] }) {
  const plot = find("#interval svg");
  const sorted = samples.toSorted((first, second) => first - second);
  const wild = Math.floor(sorted.length / 16);
  const [least, most] = [Math.min(0.995, low, sorted[wild]), Math.max(1.005, high, sorted.at(-1 - wild))];
  const x = (speedup) => 24 + 372 * Math.min(1.04, Math.max(-0.04, (speedup - least) / (most - least)));
  const magnitude = 10 ** Math.floor(Math.log10((most - least) / 6));
  const step = [1, 2, 5, 10].map((factor) => factor * magnitude).find((step) => (most - least) / step <= 6);
  for (let tick = Math.ceil(least / step); tick * step <= most; tick++) {
    draw(plot, "line", { x1: x(tick * step), x2: x(tick * step), y1: 4, y2: 80 });
    draw(plot, "text", { x: x(tick * step), y: 94 }, `${Number((tick * step).toPrecision(4))}×`);
  }
  draw(plot, "line", { class: "unity", x1: x(1), x2: x(1), y1: 4, y2: 80 });
  samples.forEach((sample, index) => {
    draw(plot, "circle", { cx: x(sample), cy: 12 + (32 * index) / samples.length, r: 3, opacity: 0.4 });
  });
  draw(plot, "rect", { x: x(low), width: Math.max(2, x(high) - x(low)), y: 58, height: 10, rx: 5, opacity: 0.4 });
  draw(plot, "circle", { cx: x(middle), cy: 63, r: 7 });
  draw(plot, "text", { x: 210, y: 114 }, "Speed-up of each sample, and the estimate with its interval");
  find("#interval").hidden = false;
}

function showMaps(maps, functions) {
  const highest = maps.flat().flatMap((strip) => strip.weights).reduce((most, weight) => Math.max(most, weight), 1);
  const colours = Object.fromEntries([...STATUSES, "cold"].map((name) => [name, themed(name)]));
  const colour = (strip, cell) => {
    if (strip.weights[cell] === 0) return colours.cold;
    return data.has_profile ? heatColour(strip.weights[cell], highest) : colours[functions[strip.rows[cell]].status];
  };
  findAll(".map").forEach((panel, side) => {
    panel.replaceChildren(panel.firstElementChild);
    // Stubs and start-up code would each take a row.
    const shown = maps[side].filter((strip) => strip.weights.length > MAP_COLUMNS / 8 || strip.weights.some(Boolean));
    for (const strip of shown.length > 0 ? shown : maps[side]) {
      const caption = make("p", {}, make("code", {}, strip.name), ` · ${bytes(strip.size)} at ${hex(strip.address)}`);
      panel.append(caption, stripCanvas(strip, colour, functions));
    }
  });
  const swatch = (background, className = "") => make("i", { className, style: `background: ${background}` });
  const gradient = `linear-gradient(to right, ${ramp().map((stop) => `rgb(${stop})`)})`;
  const key = data.has_profile
    ? [swatch(colours.cold), "never ran", swatch(gradient, "ramp"), "hottest"]
    : STATUSES.flatMap((status) => [swatch(colours[status === "unchanged" ? "cold" : status]), status]);
  find("#legend").replaceChildren(...key, ` · a cell is ${bytes(data.cell)}`);
}

function stripCanvas(strip, colour, functions) {
  const lines = Math.ceil(strip.weights.length / MAP_COLUMNS);
  const canvas = make("canvas", { width: MAP_COLUMNS * CELL_PIXELS, height: lines * CELL_PIXELS, role: "img" });
  canvas.ariaLabel = `Map of ${strip.name}`;
  const context = canvas.getContext("2d");
  strip.weights.forEach((_, cell) => {
    context.fillStyle = colour(strip, cell);
    const [column, line] = [cell % MAP_COLUMNS, Math.floor(cell / MAP_COLUMNS)];
    context.fillRect(column * CELL_PIXELS, line * CELL_PIXELS, CELL_PIXELS, CELL_PIXELS);
  });
  const cellAt = ({ offsetX, offsetY }) => {
    const size = canvas.clientWidth / MAP_COLUMNS;
    return Math.floor(offsetY / size) * MAP_COLUMNS + Math.floor(offsetX / size);
  };
  const tip = find("#tip");
  canvas.onmousemove = (event) => {
    const cell = cellAt(event);
    const work = data.has_profile ? ` · ${number(Math.round(strip.weights[cell]))} instructions` : "";
    tip.hidden = !(cell in strip.weights);
    tip.textContent = `${hex(strip.address + cell * data.cell)}${work}\n${functions[strip.rows[cell]]?.name ?? ""}`;
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - 440))}px`;
    tip.style.top = `${event.clientY + 16}px`;
  };
  canvas.onmouseleave = () => (tip.hidden = true);
  canvas.onclick = (event) => functions[strip.rows[cellAt(event)]] && showDetail(functions[strip.rows[cellAt(event)]]);
  return canvas;
}

function toFunction([name, symbol, file, status, ...sides], row) {
  const [before, after] = sides.map((side) => side && { address: side[0], size: side[1], work: side[2], taken: side[3] });
  return { row, name, symbol, file, status, before, after };
}

function tableColumns(functions) {
  const work = (own) => (own.before ?? own.after).work;
  const total = functions.reduce((sum, own) => sum + (own.before?.work ?? 0), 0) || 1;
  const figure = (title, side, field) => ({
    title,
    value: (own) => own[side]?.[field] ?? -1,
    cell: (own) => make("td", {}, own[side] ? number(own[side][field]) : "-"),
  });
  const change = (field) => {
    const value = (own) => (own.after?.[field] ?? 0) - (own.before?.[field] ?? 0);
    const cell = (own) => {
      const className = field === "size" || value(own) === 0 ? "neutral" : value(own) < 0 ? "good" : "bad";
      return make("td", { className }, value(own) === 0 ? "=" : `${value(own) > 0 ? "+" : ""}${number(value(own))}`);
    };
    return { title: "Change", value, cell };
  };
  const nameCell = (own) => {
    const button = make("button", { className: own.row in data.listings ? "listed" : "" }, own.name);
    return make("td", { title: own.name }, button);
  };
  const statusCell = (own) => make("td", { className: "status", style: `--status: var(--${own.status})` }, own.status);
  const shareCell = (own) => make("td", {}, work(own) ? `${((100 * work(own)) / total).toFixed(2)}%` : "-");
  const counts = [
    { title: "Work", value: work, cell: shareCell },
    figure("Taken before", "before", "taken"),
    figure("Taken after", "after", "taken"),
    change("taken"),
  ];
  return [
    { title: "Name", value: (own) => own.name, cell: nameCell, rises: true },
    { title: "Status", value: (own) => STATUSES.indexOf(own.status), cell: statusCell, rises: true },
    ...(data.has_profile ? counts : []),
    figure("Bytes before", "before", "size"),
    figure("Bytes after", "after", "size"),
    change("size"),
  ];
}

// Only the rows on show are in the document, which keeps it quick with any number of functions.
function showTable(functions) {
  const columns = tableColumns(functions);
  let [sorted, status, limit] = [functions, null, PAGE_ROWS];
  const render = (rows = PAGE_ROWS) => {
    limit = rows;
    const words = find("#search").value.toLowerCase().split(/\s+/).filter(Boolean);
    const hasWord = (own, word) => (own.text ??= `${own.name}\n${own.symbol}\n${own.file}`.toLowerCase()).includes(word);
    const found = sorted.filter((own) => (!status || own.status === status) && words.every((word) => hasWord(own, word)));
    const row = (own) => make("tr", { onclick: () => showDetail(own) }, ...columns.map((column) => column.cell(own)));
    find("#functions tbody").replaceChildren(...found.slice(0, limit).map(row));
    find("#shown").textContent = `Showing ${number(Math.min(limit, found.length))} of ${number(found.length)}`;
    find("#more").hidden = found.length <= limit;
  };
  const sortBy = (column, header) => {
    const rises = header.ariaSort ? header.ariaSort === "descending" : column.rises;
    const keyed = functions.map((own) => [column.value(own), own]);
    keyed.sort(([first], [second]) => ((first > second) - (first < second)) * (rises ? 1 : -1));
    sorted = keyed.map((entry) => entry[1]);
    findAll("#functions th").forEach((other) => (other.ariaSort = null));
    header.ariaSort = rises ? "ascending" : "descending";
    render();
  };
  findAll("#functions thead tr, #filters").forEach((parent) => parent.replaceChildren());
  for (const column of columns) {
    const header = make("th", { onclick: () => sortBy(column, header) }, make("button", {}, column.title));
    find("#functions thead tr").append(header);
  }
  for (const choice of [null, ...STATUSES]) {
    const count = functions.filter((own) => !choice || own.status === choice).length;
    const button = make("button", { ariaPressed: !choice, hidden: count === 0 }, `${choice ?? "all"} ${number(count)}`);
    button.onclick = () => {
      status = choice;
      findAll("#filters button").forEach((other) => (other.ariaPressed = other === button));
      render();
    };
    find("#filters").append(button);
  }
  find("#search").oninput = () => render();
  find("#more").onclick = () => render(limit + 4 * PAGE_ROWS);
  findAll("#functions th")[data.has_profile ? 2 : 1].click();
}

async function showDetail(own) {
  const sides = own.row in data.listings ? await unpack(data.listings[own.row]) : null;
  const place = (side) => (side ? `${bytes(side.size)} at ${hex(side.address)}` : "absent");
  const facts = [own.status, own.file, `${place(own.before)} → ${place(own.after)}`].filter(Boolean).join(" · ");
  const note = sides
    ? "Blocks are numbered in their old order. Choose one to find it on the other side."
    : "Only the hottest functions of a profile are disassembled.";
  find("#name").textContent = own.name;
  find("#facts").textContent = [own.symbol, facts, note].filter(Boolean).join("\n");
  find("#ribbons").replaceChildren();
  find("#ribbons").toggleAttribute("hidden", !sides);
  findAll(".listing").forEach((listing) => listing.replaceChildren());
  if (sides) showBlocks(sides);
  find("#detail").showModal();
}

function showBlocks(sides) {
  const highest = sides.flat().reduce((most, block) => Math.max(most, block.count), 1);
  const labels = new Map();
  for (const block of sides.flat()) {
    if (block.origin && !labels.has(block.origin)) labels.set(block.origin, `B${labels.size}`);
    block.label = labels.get(block.origin) ?? "new";
    block.colour = heatColour(block.count, highest);
  }
  const choose = (chosen, clickedSide) => {
    sides.forEach((blocks, side) => {
      const isTwin = (block) => block === chosen || (chosen.origin !== null && block.origin === chosen.origin);
      blocks.forEach((block) => block.element.classList.toggle("chosen", isTwin(block)));
      if (side !== clickedSide) blocks.find(isTwin)?.element.scrollIntoView({ block: "center" });
    });
  };
  findAll(".listing").forEach((listing, side) => {
    const byAddress = new Map(sides[side].map((block) => [block.address, block]));
    listing.append(make("h3", {}, side === 0 ? "Old order" : "New order"));
    let end = Infinity;
    for (const block of sides[side]) {
      if (block.address > end) listing.append(make("p", { className: "gap" }, `${bytes(block.address - end)} skipped`));
      end = block.address + block.len;
      block.element = listing.appendChild(blockElement(block, byAddress));
      block.element.onclick = () => choose(block, side);
    }
  });
  showRibbons(sides, choose);
}

function blockElement(block, byAddress) {
  const line = ([text, target, callee]) => {
    const note = callee ?? byAddress.get(target)?.label;
    return text.replace(/^\S+ /, (operation) => operation.padEnd(8)) + (note ? `  → ${note}` : "");
  };
  const place = hex(block.address) + (block.from ? ` inlined from ${block.from}` : "");
  const counts = `${number(block.count)}×${block.taken ? `, ${number(block.taken)} taken` : ""}`;
  const style = `--heat: ${block.colour}; contain-intrinsic-height: auto ${18 * (block.lines.length + 1)}px`;
  const header = make("header", {}, make("b", {}, block.label), make("span", {}, place), counts);
  return make("div", { className: "block", style }, header, make("pre", {}, block.lines.map(line).join("\n")));
}

// The old order runs along the top, the new along the bottom, and a ribbon joins each block to its copies.
function showRibbons(sides, choose) {
  for (const blocks of sides) {
    const scale = 1000 / blocks.reduce((sum, block) => sum + block.len, 0);
    blocks.reduce((left, block) => (block.right = (block.left = left) + block.len * scale), 0);
  }
  const old = new Map(sides[0].filter((block) => block.origin).map((block) => [block.origin, block]));
  const ribbons = find("#ribbons");
  for (const block of sides[1].toSorted((first, second) => first.count - second.count)) {
    if (!old.has(block.origin)) continue;
    const { left, right } = old.get(block.origin);
    const d = `M${left} 8C${left} 42 ${block.left} 42 ${block.left} 76H${block.right}C${block.right} 42 ${right} 42 ${right} 8Z`;
    draw(ribbons, "path", { d, fill: block.colour }).onclick = () => choose(block);
  }
  sides.forEach((blocks, side) => {
    for (const { left, right, colour } of blocks) {
      draw(ribbons, "rect", { x: left, width: right - left, y: 77 * side, height: 7, fill: colour });
    }
  });
}

async function showBinary(index) {
  const own = (data = binaries[index]);
  for (const selector of ["h2.binary", ".pair.binary"]) {
    findAll(selector).forEach((element, other) => (element.hidden = other !== index));
  }
  findAll("#files button").forEach((button, other) => (button.ariaPressed = other === index));
  const [maps, functions] = [await unpack(own.maps), []];
  // Heat needs no functions, so it can show while a large program's are being unpacked.
  if (data === own && data.has_profile) showMaps(maps, functions);
  for (const rows of await Promise.all(own.functions.map(unpack))) {
    rows.forEach((row) => functions.push(toFunction(row, functions.length)));
  }
  // Another may have been chosen in the meantime.
  if (data !== own) return;
  if (!data.has_profile) showMaps(maps, functions);
  showTable(functions);
  darkness.onchange = () => showMaps(maps, functions);
}

if (timing) showInterval(timing);
findAll("#files button").forEach((button, index) => {
  button.onclick = () => showBinary(index).then(() => find("#binary").scrollIntoView({ behavior: "smooth" }));
});
if (binaries.length > 0) await showBinary(0);
find("#detail").onclick = ({ target, offsetX, offsetY }) => {
  const isOutside = Math.min(offsetX, offsetY, target.clientWidth - offsetX, target.clientHeight - offsetY) < 0;
  if (target === find("#detail") && isOutside) target.close();
};
document.body.dataset.ready = "";
