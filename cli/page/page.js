// Draws the page. The model's names only ever become text nodes.
const $ = (selector) => document.querySelector(selector);
const ROWS_AT_ONCE = 200;
const views = [], tables = [];
let picked = new Set(), found = null, hits = [], hitIndex = -1;

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function addButton(parent, text, action, attributes = {}) {
  add(parent, "button", attributes, text).addEventListener("click", action);
}

function addLink(parent, node, attributes = {}) {
  const text = node.plan ? `#${node.index + 1} ${node.operations}, ${duration(node.microseconds)}` : `${node.name} (${node.type})`;
  addButton(parent, text, () => pick(node), attributes);
}

function addLinks(parent, heading, nodes, ifNone) {
  if (nodes.length || ifNone) add(parent, "h3", {}, heading);
  if (!nodes.length && ifNone) add(parent, "p", {}, ifNone);
  for (const node of nodes) addLink(parent, node);
}

function addFacts(parent, heading, facts) {
  if (!facts.length) return;
  add(parent, "h3", {}, heading);
  const list = add(parent, "dl", facts.some(([name]) => name.length > 20) ? { class: "stacked" } : {});
  for (const [name, value] of facts) {
    add(list, "dt", {}, name);
    add(list, "dd", {}, value);
  }
}

const factOf = ({ name, type, value }) => [name, [type, value].filter((part) => part !== undefined).join(" = ")];
const tensorFacts = (names) => names.filter(Boolean).map((name) => factOf(tensors.get(name) ?? { name }));
const outputsOf = (layer) => layer.outputs.map(({ name }) => name);

function describeLayer(panel, layer) {
  add(panel, "h2", {}, layer.name);
  add(panel, "p", {}, layer.type);
  addFacts(panel, "Attributes", layer.attributes.map(factOf));
  addFacts(panel, "Inputs", tensorFacts(layer.inputs));
  addFacts(panel, "Outputs", tensorFacts(outputsOf(layer)));
  for (const plan of layer.isPort ? [] : plans)
    addLinks(panel, `Kernels in ${plan.title}`, layer.kernels.filter((kernel) => kernel.plan === plan), "None: it was folded away, became a view, or is not in this plan.");
}

function describeKernel(panel, kernel) {
  const { plan } = kernel;
  add(panel, "h2", {}, `#${kernel.index + 1} ${kernel.operations}`);
  add(panel, "p", {}, `A kernel of ${plan.title}`);
  addFacts(panel, "Kernel", KERNEL_COLUMNS.slice(3).map((column) => [column[0], cellText(column, kernel)]));
  addLinks(panel, "Layers", kernel.layers);
  const read = new Set(kernel.layers.flatMap((layer) => layer.inputs)), made = new Set(kernel.layers.flatMap(outputsOf));
  addFacts(panel, "Its layers read", tensorFacts([...read].filter((name) => !made.has(name))));
  addFacts(panel, "Its layers make", tensorFacts([...made].filter((name) => !read.has(name))));
  const buffers = kernel.buffers.map((id) => plan.engine.buffers[id]);
  addFacts(panel, "Buffers", buffers.map(({ kind, name, bytes }) => [name ?? kind, scaled(bytes, "B")]));
  for (const other of plans.filter((other) => other !== plan))
    addLinks(panel, `In ${other.title}`, [...picked].filter((node) => node.plan === other), "No kernel has these layers.");
}

function describe(node) {
  const panel = $("#details");
  panel.replaceChildren();
  if (node) (node.plan ? describeKernel : describeLayer)(panel, node);
  else {
    add(panel, "p", {}, "Click a layer or a kernel to see its shapes and what it became. Drag or scroll to pan; pinch, or scroll with Ctrl, to zoom.");
    add(panel, "p", {}, "A kernel's colour is its precision, and the bar under it is its time. A grey layer needs no kernel.");
    const legend = add(panel, "p", { class: "legend" });
    for (const precision of unique(kernels.map((kernel) => kernel.precision)).filter(Boolean)) {
      const entry = add(legend, "span");
      add(entry, "i", { class: "swatch", style: `background: ${colourOf(precision)}` });
      entry.append(precision);
    }
  }
  if (!model) add(panel, "p", {}, "For the layers' graph, shapes and attributes, give kiln inspect the plan's model with --model.");
}

// Marks a node and what stands for it in every other graph. The view that was clicked stays put.
function pick(node, clicked) {
  const own = node?.layers ?? (node ? [node] : []);
  picked = new Set(node ? [node, ...own, ...own.flatMap((layer) => layer.kernels).filter((kernel) => kernel.plan !== node.plan)] : []);
  for (const { view, holds } of views) view.show([...picked].filter(holds), view === clicked);
  for (const table of tables) table.mark();
  describe(node);
  if (!clicked) $("#explorer").scrollIntoView({ block: "nearest" });
}

function listHits() {
  const list = $("#found"), first = Math.max(0, hitIndex - (hitIndex % ROWS_AT_ONCE));
  list.replaceChildren();
  if (!found) return;
  add(list, "p", {}, hits.length ? `${hits.length} found. Enter goes to the next.` : "Nothing found.");
  for (const hit of hits.slice(first, first + ROWS_AT_ONCE)) addLink(list, hit, hit === hits[hitIndex] ? { "aria-current": true } : {});
  list.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
}

function search(query) {
  const whole = query.trim().toLowerCase(), words = whole.split(/\s+/);
  const isExact = (node) => node.name.toLowerCase() === whole;
  hits = whole ? [...layers, ...kernels].filter((node) => words.every((word) => node.words.includes(word))) : [];
  hits.sort((a, b) => isExact(b) - isExact(a));
  [found, hitIndex] = [whole ? new Set(hits) : null, -1];
  listHits();
  for (const { view } of views) Object.assign(view, { found }).draw();
  for (const table of tables) table.fill();
}

function drawSummary({ title, engine, profile, total }) {
  const column = add($("#summaries"), "div");
  const ports = (list) => list.slice(0, 4).map((p) => `${p.name} ${p.dtype}[${p.dimensions.join(", ")}]`).join(", ") + (list.length > 4 ? ` and ${list.length - 4} more` : "");
  add(column, "p", {}, `${plans.length > 1 ? `${title} on ` : ""}${engine.device} (${engine.device_name}), ${engine.precision}: ${ports(engine.inputs)} \u2192 ${ports(engine.outputs)}`);
  const fused = new Set(engine.kernels.flatMap((kernel) => kernel.layers.map((layer) => layer.name)));
  const cards = add(column, "div", { class: "figures" });
  for (const [figure, caption] of [
    [duration(total), "in kernels"],
    [engine.kernels.length, `kernels for ${fused.size + engine.folded_layers.length} layers`],
    [scaled(profile.reduce((sum, row) => sum + row.flops, 0), "FLOP"), "a run"],
    [scaled(engine.weight_bytes, "B"), "of weights"],
    [scaled(engine.arena_bytes, "B"), "of arena"],
  ]) {
    const card = add(cards, "div");
    add(card, "b", {}, figure);
    card.append(caption);
  }
}

function drawGraph(heading, nodes, holds) {
  const pane = add($("#explorer"), "section"), bar = add(pane, "div", { class: "bar" });
  $("#side").before(pane);
  add(bar, "h2", {}, heading);
  addButton(bar, "\u2212", () => view.zoom(1 / 1.5), { "aria-label": "Zoom out" });
  addButton(bar, "+", () => view.zoom(1.5), { "aria-label": "Zoom in" });
  addButton(bar, "Fit", () => view.fit(), { "aria-label": "Show the whole graph" });
  const view = new GraphView(add(pane, "canvas", { tabindex: 0, role: "img", "aria-label": heading }), nodes, (node) => pick(node, view));
  views.push({ view, holds });
}

function drawArena({ title, engine, kernels }) {
  const section = add($("#arenas"), "section"), width = 1400 / plans.length, height = 150, left = 62;
  add(section, "h2", {}, `Arena of ${title}`);
  add(section, "p", {}, "Each block is a tensor: across, the kernels that it lives through; upwards, its place in memory.");
  const svg = add(section, "svg", { class: "arena", role: "img", "aria-label": "The arena's layout", viewBox: `0 0 ${width} ${height + 18}` });
  const across = (width - left) / kernels.length, up = height / (engine.arena_bytes || 1);
  add(svg, "text", { x: 0, y: 10 }, scaled(engine.arena_bytes, "B"));
  add(svg, "text", { x: 0, y: height }, "0");
  add(svg, "text", { x: left, y: height + 14 }, "kernel 1");
  add(svg, "text", { x: width, y: height + 14, "text-anchor": "end" }, kernels.length);
  for (const buffer of engine.buffers.filter(({ kind, first_kernel }) => kind === "arena" && kernels[first_kernel])) {
    const maker = kernels[buffer.first_kernel];
    const block = add(svg, "rect", {
      x: left + buffer.first_kernel * across, width: (buffer.last_kernel - buffer.first_kernel + 1) * across,
      y: height - (buffer.offset + buffer.bytes) * up, height: Math.max(1, buffer.bytes * up),
      fill: maker.colour, "fill-opacity": buffer.first_kernel % 2 ? 0.6 : 0.85,
    });
    block.addEventListener("click", () => pick(maker));
    add(block, "title", {}, `${scaled(buffer.bytes, "B")} from ${maker.name}`);
  }
}

// Each column is a heading, what to sort by, and how to show it if that is a number.
const KERNEL_COLUMNS = [
  ["#", (k) => k.index + 1, String],
  ["Layers", (k) => k.name],
  ["Fused", (k) => k.operations.replaceAll("+", " + ")],
  ["Precision", (k) => k.precision ?? ""],
  ["Tactic", (k) => k.tactic],
  ["Time", (k) => k.microseconds, duration],
  ["Share", (k) => k.microseconds / (k.plan.total || 1), percent],
  ["Compute", (k) => k.flopRate, (rate) => scaled(rate, "FLOP/s")],
  ["Memory", (k) => k.byteRate, (rate) => scaled(rate, "B/s")],
  ["Of roofline", (k) => k.roofline, (share, k) => (k.plan.roofs ? `${percent(share)} ${k.limit}` : "")],
];
const tacticsOf = (kernels) => kernels.map((k) => `#${k.index + 1} ${k.precision ?? ""} ${k.tactic}`).join("; ");
const COMPARISON_COLUMNS = [
  ["Layers", (pair) => unique(pair.flat().flatMap((k) => k.layers.map(({ name }) => name))).join(" + ")],
  ["Kernels of A", ([a]) => tacticsOf(a)],
  ["Kernels of B", ([, b]) => tacticsOf(b)],
  ["Time of A", ([a]) => timeOf(a), duration],
  ["Time of B", ([, b]) => timeOf(b), duration],
  ["B \u2212 A", ([a, b]) => timeOf(b) - timeOf(a), (us) => `${us < 0 ? "\u2212" : "+"}${duration(Math.abs(us))}`],
];
const cellText = ([, key, show], item) => (show ? show(key(item), item) : key(item));

// An item is a kernel, or lists of them. The table starts sorted by its sixth column, a time.
function drawTable(heading, note, columns, items) {
  const section = add($("#tables"), "section"), collator = new Intl.Collator("en", { numeric: true });
  add(section, "h2", {}, heading);
  add(section, "p", {}, note);
  const scroller = add(section, "div", { class: "rows" }), table = add(scroller, "table");
  const headings = add(add(table, "thead"), "tr"), body = add(table, "tbody"), more = add(scroller, "button");
  const kernelsOf = (item) => [item].flat(2);
  let shown = [];
  const mark = () => [...body.rows].forEach((row, i) => row.classList.toggle("picked", kernelsOf(shown[i]).some((k) => picked.has(k))));
  const extend = () => {
    for (const item of shown.slice(body.rows.length, body.rows.length + ROWS_AT_ONCE)) {
      const row = add(body, "tr");
      row.addEventListener("click", () => pick(kernelsOf(item)[0]));
      for (const column of columns) add(row, "td", { class: column[2] ? "number" : "wraps" }, cellText(column, item));
    }
    more.hidden = body.rows.length === shown.length;
    more.textContent = `Show more of the other ${shown.length - body.rows.length}`;
    mark();
  };
  const fill = () => {
    shown = items.filter((item) => !found || kernelsOf(item).some((k) => found.has(k) || k.layers.some((layer) => found.has(layer))));
    body.replaceChildren();
    extend();
  };
  more.addEventListener("click", extend);
  for (const [name, key, show] of columns) {
    const cell = add(headings, "th", { class: show ? "number" : "" }, name);
    cell.addEventListener("click", () => {
      const was = cell.getAttribute("aria-sort"), descending = was ? was === "ascending" : Boolean(show);
      for (const other of headings.children) other.removeAttribute("aria-sort");
      cell.setAttribute("aria-sort", descending ? "descending" : "ascending");
      items.sort((a, b) => (descending ? -1 : 1) * (show ? key(a) - key(b) : collator.compare(key(a), key(b))));
      fill();
    });
  }
  headings.children[5].click();
  tables.push({ fill, mark });
}

function roofNote(roofs) {
  const limits = Object.entries(roofs ?? {}).map(([name, rate]) => (name === "bytes" ? scaled(rate, "B/s") : `${scaled(rate, "FLOP/s")} in ${name}`));
  return roofs ? `The roofline was measured here: ${limits.join(", ")}. A kernel can pass it if its data stays in cache, or if it saves multiplications, as Winograd's method does.` : "";
}

document.title = $("#title").textContent = plans.map((plan) => plan.title).join(" and ");
plans.forEach(drawSummary);
if (model) drawGraph(`Layers of ${model.title}`, modelNodes, (node) => node.isDrawn);
for (const plan of plans) drawGraph(`Kernels of ${plan.title}`, plan.kernels, (node) => node.plan === plan);
if (plans.length > 1) drawTable("Side by side", "Each row has the kernels that do the same layers in the two plans.", COMPARISON_COLUMNS, matchKernels());
for (const plan of plans) drawTable(`Kernels of ${plan.title}`, roofNote(plan.roofs), KERNEL_COLUMNS, [...plan.kernels]);
plans.forEach(drawArena);
describe();
for (const { view } of views) view.draw();

$("#search").addEventListener("input", ({ target }) => search(target.value));
$("#search").addEventListener("keydown", ({ key, shiftKey }) => {
  if (key !== "Enter" || !hits.length) return;
  hitIndex = shiftKey ? (Math.max(hitIndex, 0) + hits.length - 1) % hits.length : (hitIndex + 1) % hits.length;
  pick(hits[hitIndex]);
  listHits();
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === $("#search")) return;
  event.preventDefault();
  $("#search").select();
});
