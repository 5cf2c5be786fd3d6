// Draws the page from its data. The model's names only ever become text nodes.
"use strict";
const { title, engine, profile, roofs } = JSON.parse(document.getElementById("data").textContent);
const $ = (selector) => document.querySelector(selector);
const COLOURS = {
  float32: "#3d6fd1", float16: "#17876d", bfloat16: "#8657c9", int8: "#c9651a", float8_e4m3fn: "#c43d6b",
};
const colourOf = (precision) => COLOURS[precision] ?? "#697386";

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function scaled(amount, unit) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(amount || 1) / 3)));
  return `${Number((amount / 1000 ** power).toPrecision(3))} ${["", "k", "M", "G", "T"][power]}${unit}`;
}
const duration = (us) => (us < 1000 ? `${us.toFixed(1)} \u00b5s` : `${(us / 1000).toFixed(2)} ms`);
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;

const total = profile.reduce((sum, row) => sum + row.microseconds, 0);
const kernels = engine.kernels.map((kernel, index) => {
  const { microseconds, flops, bytes } = profile[index];
  const seconds = microseconds / 1e6 || Infinity;
  const computing = flops / (roofs?.[kernel.precision] ?? Infinity);
  const moving = bytes / (roofs?.bytes ?? Infinity);
  return {
    ...kernel, index, microseconds, flopRate: flops / seconds, byteRate: bytes / seconds,
    roofline: Math.max(computing, moving) / seconds, limit: computing > moving ? "compute" : "memory",
    elements: [],
  };
});

function pick(kernel) {
  for (const element of document.querySelectorAll(".picked")) element.classList.remove("picked");
  for (const element of [...kernel.elements, kernel.row]) element.classList.add("picked");
  $("#rows").scrollTop = kernel.row.offsetTop - $("#rows").clientHeight / 2;
}

function link(element, kernel, tooltip) {
  kernel.elements.push(element);
  element.addEventListener("click", () => pick(kernel));
  add(element, "title", {}, tooltip);
}

function drawSummary() {
  document.title = $("#title").textContent = title;
  const ports = (list) => list.map((p) => `${p.name} ${p.dtype}[${p.dimensions.join(", ")}]`).join(", ");
  $("#subtitle").textContent = `${engine.device} (${engine.device_name}), ${engine.precision}: ` +
    `${ports(engine.inputs)} \u2192 ${ports(engine.outputs)}`;
  const fused = new Set(kernels.flatMap((kernel) => kernel.layers.map((layer) => layer.name)));
  const figures = [
    [duration(total), "in kernels"],
    [kernels.length, `kernels for ${fused.size + engine.folded_layers.length} layers`],
    [scaled(profile.reduce((sum, row) => sum + row.flops, 0), "FLOP"), "a run"],
    [scaled(engine.weight_bytes, "B"), "of weights"],
    [scaled(engine.arena_bytes, "B"), "of arena"],
  ];
  for (const [figure, caption] of figures) {
    const card = add($("#figures"), "div");
    add(card, "b", {}, figure);
    card.append(caption);
  }
  for (const precision of new Set(kernels.map((kernel) => kernel.precision))) {
    const entry = add($("#legend"), "span");
    add(entry, "i", { class: "swatch", style: `background: ${colourOf(precision)}` });
    entry.append(precision);
  }
  add($("#legend"), "span", {}, "In running order, read like text. The bar under a kernel is its time.");
}

// Kernels run left to right and wrap. What a kernel reads comes by a line, or by an arc if it is older.
function drawGraph() {
  const svg = $("#graph"), width = svg.parentNode.clientWidth;
  const columns = Math.max(2, Math.floor(width / 142)), pitch = width / columns;
  const box = { width: pitch - 16, height: 24 }, rowPitch = 54;
  const slowest = kernels.reduce((most, kernel) => Math.max(most, kernel.microseconds), 1e-9);
  const at = (index) => ({ x: (index % columns) * pitch + 8, y: Math.floor(index / columns) * rowPitch + 18 });
  svg.setAttribute("width", width);
  svg.setAttribute("height", Math.ceil(kernels.length / columns) * rowPitch);
  for (const kernel of kernels)
    for (const source of kernel.reads_from) add(svg, "path", { d: edge(at(source), at(kernel.index), kernel.index - source, box) });
  for (const kernel of kernels) {
    const { x, y } = at(kernel.index), node = add(svg, "g"), fill = colourOf(kernel.precision);
    const room = Math.floor(box.width / 7), { operations } = kernel;
    add(node, "rect", { x, y, ...box, rx: 4, fill });
    add(node, "rect", { x, y: y + box.height + 2, width: (box.width * kernel.microseconds) / slowest, height: 3, fill });
    add(node, "text", { x: x + box.width / 2, y: y + 16 }, operations.length > room ? `${operations.slice(0, room - 1)}\u2026` : operations);
    link(node, kernel, `${kernel.index + 1}. ${kernel.name}\n${operations}, ${duration(kernel.microseconds)}`);
  }
}

function edge(from, to, distance, box) {
  const middle = box.height / 2, start = from.x + box.width * 0.7, end = to.x + box.width * 0.3;
  if (distance === 1 && from.y === to.y) return `M${from.x + box.width},${from.y + middle} H${to.x}`;
  if (distance === 1) return `M${from.x + box.width},${from.y + middle} h8 M${to.x},${to.y + middle} h-8`;
  const lift = Math.min(22, 10 + 2 * distance);
  if (from.y === to.y) return `M${start},${from.y} C${start},${from.y - lift} ${end},${to.y - lift} ${end},${to.y}`;
  const bottom = from.y + box.height;
  return `M${start},${bottom} C${start},${bottom + 22} ${end},${to.y - 22} ${end},${to.y}`;
}

function drawArena() {
  const svg = $("#arena"), width = svg.parentNode.clientWidth - 32, height = 150, left = 62;
  const across = (width - left) / kernels.length, up = height / (engine.arena_bytes || 1);
  svg.setAttribute("width", width);
  svg.setAttribute("height", height + 18);
  add(svg, "text", { x: 0, y: 10 }, scaled(engine.arena_bytes, "B"));
  add(svg, "text", { x: 0, y: height }, "0");
  add(svg, "text", { x: left, y: height + 14 }, "kernel 1");
  add(svg, "text", { x: width, y: height + 14, "text-anchor": "end" }, kernels.length);
  for (const buffer of engine.buffers.filter(({ kind, first_kernel }) => kind === "arena" && kernels[first_kernel])) {
    const maker = kernels[buffer.first_kernel];
    const block = add(svg, "rect", {
      x: left + buffer.first_kernel * across, width: (buffer.last_kernel - buffer.first_kernel + 1) * across,
      y: height - (buffer.offset + buffer.bytes) * up, height: Math.max(1, buffer.bytes * up),
      fill: colourOf(maker.precision), "fill-opacity": buffer.first_kernel % 2 ? 0.6 : 0.85,
    });
    link(block, maker, `${scaled(buffer.bytes, "B")} from ${maker.name}`);
  }
}

// Each column is a heading, what to sort by, and how to show it if that is a number.
const COLUMNS = [
  ["#", (k) => k.index + 1, String],
  ["Layers", (k) => k.name],
  ["Fused", (k) => k.operations.replaceAll("+", " + ")],
  ["Precision", (k) => k.precision],
  ["Tactic", (k) => k.tactic],
  ["Time", (k) => k.microseconds, duration],
  ["Share", (k) => k.microseconds / (total || 1), percent],
  ["Compute", (k) => k.flopRate, (rate) => scaled(rate, "FLOP/s")],
  ["Memory", (k) => k.byteRate, (rate) => scaled(rate, "B/s")],
  ["Of roofline", (k) => k.roofline, (share, k) => (roofs ? `${percent(share)} ${k.limit}` : "")],
];

function sortBy(heading, key, isNumber) {
  const was = heading.getAttribute("aria-sort"), descending = was ? was === "ascending" : isNumber;
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const compare = (a, b) => (isNumber ? a - b : a.localeCompare(b, "en", { numeric: true }));
  for (const kernel of [...kernels].sort((a, b) => (descending ? -1 : 1) * compare(key(a), key(b)))) $("tbody").append(kernel.row);
}

function drawTable() {
  for (const kernel of kernels) {
    kernel.row = add($("tbody"), "tr");
    kernel.row.addEventListener("click", () => pick(kernel));
    for (const [, key, show] of COLUMNS)
      add(kernel.row, "td", { class: show ? "number" : key(kernel) === kernel.precision ? "" : "wraps" }, show ? show(key(kernel), kernel) : key(kernel));
  }
  for (const [name, key, show] of COLUMNS) {
    const heading = add($("thead tr"), "th", { class: show ? "number" : "" }, name);
    heading.addEventListener("click", () => sortBy(heading, key, Boolean(show)));
    if (name === "Time") heading.click();
  }
  $("#filter").addEventListener("input", ({ target }) => {
    for (const { row } of kernels) row.hidden = !row.textContent.toLowerCase().includes(target.value.toLowerCase());
  });
  const limits = Object.entries(roofs ?? {}).map(([name, rate]) => name === "bytes" ? scaled(rate, "B/s") : `${scaled(rate, "FLOP/s")} in ${name}`);
  $("#method").textContent = roofs ?
    `The roofline was measured here: ${limits.join(", ")}. A kernel can pass it if its data stays in cache, or if it saves multiplications, as Winograd's method does.` : "";
  $("#folded summary").textContent = `${engine.folded_layers.length} layers were folded away, or became views`;
  $("#folded p").textContent = engine.folded_layers.map(({ name, type }) => `${name} (${type})`).join(", ");
}

drawSummary();
drawGraph();
drawArena();
drawTable();
