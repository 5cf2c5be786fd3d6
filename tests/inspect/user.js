// What a test does to the report page, and what it sees. It knows the page only by its elements.
const all = (selector, parent = document) => [...parent.querySelectorAll(selector)];
const graphs = () => all("canvas");

// What each canvas shows: a new width clears it.
const frames = new Map(), { set, get } = Object.getOwnPropertyDescriptor(HTMLCanvasElement.prototype, "width");
Object.defineProperty(HTMLCanvasElement.prototype, "width", {
  get,
  set(width) {
    frames.set(this, { fillText: [], fillRect: [], strokeRect: [], moveTo: [] });
    set.call(this, width);
  },
});
for (const method of ["fillText", "fillRect", "strokeRect", "moveTo"]) {
  const original = CanvasRenderingContext2D.prototype[method];
  CanvasRenderingContext2D.prototype[method] = function (...given) {
    const [text, x, y] = method === "fillText" ? given : ["", ...given];
    const point = this.getTransform().transformPoint({ x, y });
    frames.get(this.canvas)[method].push({ text, x: point.x / devicePixelRatio, y: point.y / devicePixelRatio });
    original.apply(this, given);
  };
}

function seen(canvas) {
  const { fillText, fillRect, strokeRect, moveTo } = frames.get(canvas);
  return { texts: fillText.map(({ text }) => text), boxes: fillRect.length, marked: strokeRect.length, edges: moveTo.length };
}

function point(canvas, type, x, y) {
  const { left, top } = canvas.getBoundingClientRect();
  canvas.dispatchEvent(new PointerEvent(type, { pointerId: 1, clientX: left + x, clientY: top + y }));
}

const placeOf = (canvas, label) => frames.get(canvas).fillText.find(({ text }) => text.startsWith(label));

function click(canvas, label) {
  const { x, y } = placeOf(canvas, label);
  point(canvas, "pointerdown", x, y);
  point(canvas, "pointerup", x, y);
}

function drag(canvas, dx, dy) {
  point(canvas, "pointerdown", 5, 5);
  point(canvas, "pointermove", 5 + dx, 5 + dy);
  point(canvas, "pointerup", 5 + dx, 5 + dy);
}

function find(query) {
  const [box] = all("input[type=search]");
  box.value = query;
  box.dispatchEvent(new Event("input"));
  box.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter" }));
}

const press = (text, parent) => all("button, th", parent).find((button) => button.textContent.startsWith(text)).click();
const rowsOf = (table) => all("tbody tr", all("table")[table]).map((row) => all("td", row).map((cell) => cell.textContent));
const details = () => ({
  title: all("#details h2")[0].textContent,
  facts: Object.fromEntries(all("#details dt").map((name) => [name.textContent, name.nextSibling.textContent])),
  links: all("#details button").map((link) => link.textContent),
});

const errors = [];
addEventListener("error", ({ message }) => errors.push(message));

function report(act) {
  let result = null;
  try {
    result = act();
  } catch (error) {
    errors.push(error.stack);
  }
  const fetched = performance.getEntriesByType("resource").map(({ name }) => name);
  document.body.append(`RESULT ${encodeURIComponent(JSON.stringify({ result, errors, fetched }))} END`);
}
