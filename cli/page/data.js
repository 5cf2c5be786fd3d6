// Joins the model's layers to each plan's kernels. Names are the user's, so they are keys of Maps only.
const { plans, model } = JSON.parse(document.getElementById("data").textContent);
const COLOURS = {
  float32: "#3d6fd1", float16: "#17876d", bfloat16: "#8657c9", int8: "#c9651a", uint8: "#c9651a",
  float8_e4m3fn: "#c43d6b",
};
const GREY = "#697386", PORT_COLOUR = "#39424f";
const colourOf = (precision) => COLOURS[precision] ?? "#2b7f9e";

function scaled(amount, unit) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(amount || 1) / 3)));
  return `${Number((amount / 1000 ** power).toPrecision(3))} ${["", "k", "M", "G", "T"][power]}${unit}`;
}
const duration = (us) => (us < 1000 ? `${us.toFixed(1)} \u00b5s` : `${(us / 1000).toFixed(2)} ms`);
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
const timeOf = (kernels) => kernels.reduce((sum, kernel) => sum + kernel.microseconds, 0);
const unique = (items) => [...new Set(items)];

const layers = [], layersByName = new Map(), tensors = new Map();

function addLayer(fields) {
  const layer = { inputs: [], outputs: [], attributes: [], kernels: [], sources: [], ...fields };
  layer.name ||= layer.outputs.find(({ name }) => name)?.name ?? "";
  layers.push(layer);
  if (!layer.isPort) layersByName.set(layer.name, [...(layersByName.get(layer.name) ?? []), layer]);
  for (const output of layer.outputs) if (output.name) tensors.set(output.name, { ...output, maker: layer });
  return layer;
}

// Returns the nodes of the model's graph, in which a constant is only a fact about its readers.
function readModel() {
  for (const constant of model.constants) tensors.set(constant.name, constant);
  for (const input of model.inputs) addLayer({ type: "Input", outputs: [input], isPort: true });
  for (const layer of model.layers) addLayer(layer).isDrawn = layer.type !== "Constant";
  for (const name of model.outputs) addLayer({ name, type: "Output", inputs: [name], isPort: true });
  for (const { type, outputs, attributes } of model.layers)
    if (type === "Constant" && outputs[0]?.name) tensors.get(outputs[0].name).value = attributes[0]?.value;
  const nodes = layers.filter((layer) => (layer.isDrawn ||= layer.isPort));
  for (const node of nodes) {
    node.sources = unique(node.inputs.map((name) => tensors.get(name)?.maker)).filter((maker) => maker?.isDrawn);
    node.label = node.isPort ? node.name : node.type;
    node.caption = (node.outputs[0] ?? tensors.get(node.inputs[0]))?.type ?? "";
  }
  return nodes;
}

// A layer inside a function is named "call/layer", and counts as its call.
function layersFor({ name, type }) {
  const named = layersByName.get(name), alike = named?.filter((layer) => layer.type === type);
  if (named) return alike.length ? alike : named;
  for (let end = name.lastIndexOf("/"); end > 0; end = name.lastIndexOf("/", end - 1)) {
    const calls = layersByName.get(name.slice(0, end))?.filter((layer) => layer.isDrawn);
    if (calls?.length) return calls;
  }
  return [addLayer({ name, type })];
}

function readPlan(plan, place) {
  const { engine, profile, roofs } = plan;
  const slowest = profile.reduce((most, row) => Math.max(most, row.microseconds), 1e-9);
  if (plans.length > 1) plan.title = `${"AB"[place]}: ${plan.title}`;
  plan.kernels = engine.kernels.map((kernel, index) => {
    const { microseconds, flops, bytes } = profile[index], seconds = microseconds / 1e6 || Infinity;
    const computing = flops / (roofs?.[kernel.precision] ?? Infinity), moving = bytes / (roofs?.bytes ?? Infinity);
    return {
      ...kernel, plan, index, microseconds, flopRate: flops / seconds, byteRate: bytes / seconds,
      roofline: Math.max(computing, moving) / seconds, limit: computing > moving ? "compute" : "memory",
      layers: unique(kernel.layers.flatMap(layersFor)), label: kernel.operations, colour: colourOf(kernel.precision),
      caption: `#${index + 1} \u00b7 ${duration(microseconds)}`, heat: microseconds / slowest,
    };
  });
  for (const kernel of plan.kernels) {
    kernel.sources = kernel.reads_from.filter((index) => index < kernel.index).map((index) => plan.kernels[index]);
    for (const layer of kernel.layers) layer.kernels.push(kernel);
  }
  engine.folded_layers.forEach(layersFor);
  plan.total = timeOf(plan.kernels);
}

// Two plans fuse differently. A kernel is compared along with all that hold its chief layer.
function matchKernels() {
  const leaders = new Map(kernels.map((kernel) => [kernel, kernel])), groups = new Map();
  const leaderOf = (kernel) => {
    while (leaders.get(kernel) !== kernel) kernel = leaders.set(kernel, leaders.get(leaders.get(kernel))).get(kernel);
    return kernel;
  };
  for (const chief of unique(kernels.map((kernel) => kernel.layers[0])))
    for (const kernel of chief?.kernels ?? []) leaders.set(leaderOf(kernel), leaderOf(chief.kernels[0]));
  for (const kernel of kernels) {
    const leader = leaderOf(kernel);
    if (!groups.has(leader)) groups.set(leader, plans.map(() => []));
    groups.get(leader)[plans.indexOf(kernel.plan)].push(kernel);
  }
  return [...groups.values()];
}

const modelNodes = model ? readModel() : [];
plans.forEach(readPlan);
const kernels = plans.flatMap((plan) => plan.kernels);
for (const layer of layers) {
  layer.colour = layer.isPort ? PORT_COLOUR : (layer.kernels[0]?.colour ?? GREY);
  layer.words = [layer.name, layer.type, ...layer.inputs, ...layer.outputs.flatMap(({ name, type }) => [name, type])].join("\n").toLowerCase();
}
for (const kernel of kernels)
  kernel.words = [kernel.name, kernel.operations, kernel.tactic, kernel.precision, ...kernel.layers.flatMap(({ name, type }) => [name, type])].join("\n").toLowerCase();
