// A graph on a canvas, to pan, zoom and click. Only what is in view is drawn.
const LEGIBLE_SCALE = 0.4;

class GraphView {
  // A node has `sources`, a `label`, a `caption`, a `colour` and perhaps a `heat` from 0 to 1.
  constructor(canvas, nodes, onPick) {
    Object.assign(this, { canvas, picked: new Set(), found: null, scale: 1 }, layOut(nodes));
    this.x = 0; // the point of the graph that is in the middle of the canvas
    this.y = canvas.clientHeight / 2 - BOX.height;
    this.listen(onPick);
    new ResizeObserver(() => this.draw()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
  }

  listen(onPick) {
    const { canvas } = this;
    let last = null, travelled = 0;
    canvas.addEventListener("pointerdown", (event) => {
      [last, travelled] = [event, 0];
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => {
      if (last?.pointerId !== event.pointerId) {
        canvas.title = this.nodeAt(event)?.name ?? "";
        return;
      }
      const dx = last.clientX - event.clientX, dy = last.clientY - event.clientY;
      [last, travelled] = [event, travelled + Math.hypot(dx, dy)];
      this.pan(dx, dy);
    });
    canvas.addEventListener("pointerup", (event) => {
      if (last && travelled < 4) onPick(this.nodeAt(event));
      last = null;
    });
    canvas.addEventListener("pointercancel", () => (last = null));
    canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      const unit = event.deltaMode ? 30 : 1; // a pinch arrives as a wheel with Ctrl
      if (event.ctrlKey || event.metaKey) this.zoom(2 ** Math.max(-0.5, Math.min(0.5, (-event.deltaY * unit) / 100)), this.pointAt(event));
      else this.pan(event.deltaX * unit, event.deltaY * unit);
    }, { passive: false });
    canvas.addEventListener("keydown", (event) => {
      const move = { ArrowLeft: [-80, 0], ArrowRight: [80, 0], ArrowUp: [0, -80], ArrowDown: [0, 80] }[event.key];
      const factor = { "+": 1.5, "=": 1.5, "-": 1 / 1.5 }[event.key];
      if (event.ctrlKey || event.metaKey || !(move || factor)) return;
      event.preventDefault();
      if (move) this.pan(...move);
      else this.zoom(factor);
    });
  }

  pointAt({ clientX, clientY }) {
    const { left, top, width, height } = this.canvas.getBoundingClientRect();
    return { x: this.x + (clientX - left - width / 2) / this.scale, y: this.y + (clientY - top - height / 2) / this.scale };
  }

  nodeAt(event) {
    const { x, y } = this.pointAt(event);
    return this.rows[Math.round(y / ROW_PITCH)]?.find((node) => Math.abs(node.x - x) <= BOX.width / 2 && Math.abs(node.y - y) <= BOX.height / 2);
  }

  get wholeScale() {
    const { clientWidth, clientHeight } = this.canvas;
    return Math.min(1, clientWidth / (this.right - this.left), clientHeight / (this.bottom + 2 * ROW_PITCH));
  }

  pan(dx, dy) {
    this.x = Math.max(this.left, Math.min(this.right, this.x + dx / this.scale));
    this.y = Math.max(0, Math.min(this.bottom, this.y + dy / this.scale));
    this.draw();
  }

  zoom(factor, { x, y } = this) {
    const scale = Math.max(this.wholeScale, Math.min(3, this.scale * factor)), kept = this.scale / scale;
    Object.assign(this, { scale, x: x + (this.x - x) * kept, y: y + (this.y - y) * kept });
    this.draw();
  }

  fit() {
    Object.assign(this, { scale: this.wholeScale, x: (this.left + this.right) / 2, y: this.bottom / 2 });
    this.draw();
  }

  // Marks the nodes and, unless told to stay, goes to the first.
  show(nodes, stays) {
    this.picked = new Set(nodes);
    if (nodes.length && !(stays && this.scale >= LEGIBLE_SCALE))
      Object.assign(this, { x: nodes[0].x, y: nodes[0].y, scale: this.scale < LEGIBLE_SCALE ? 1 : this.scale });
    this.draw();
  }

  draw() {
    const { canvas, scale } = this, { clientWidth: width, clientHeight: height } = canvas;
    const pen = canvas.getContext("2d"), density = devicePixelRatio, style = getComputedStyle(canvas);
    const ink = style.getPropertyValue("--ink"), faint = style.getPropertyValue("--faint");
    canvas.width = width * density;
    canvas.height = height * density;
    pen.scale(density, density);
    pen.translate(width / 2, height / 2);
    pen.scale(scale, scale);
    pen.translate(-this.x, -this.y);
    const reach = height / 2 / scale + BOX.height, top = this.y - reach, bottom = this.y + reach;
    for (const isPicked of [false, true]) {
      pen.beginPath();
      for (const edge of this.edges)
        if (edge.to.y >= top && edge.from.y <= bottom && isPicked === (this.picked.has(edge.from) || this.picked.has(edge.to))) this.trace(pen, edge);
      pen.strokeStyle = isPicked ? ink : faint;
      pen.lineWidth = Math.max(isPicked ? 1.8 : 1, 0.4 / scale);
      pen.stroke();
    }
    pen.textAlign = "center";
    pen.strokeStyle = "#f2b01e";
    pen.lineWidth = 4 / Math.min(1, scale);
    for (const row of this.rows.slice(Math.max(0, Math.ceil(top / ROW_PITCH)), Math.max(0, Math.ceil(bottom / ROW_PITCH))))
      for (const node of row ?? []) if (Math.abs(node.x - this.x) < width / 2 / scale + BOX.width / 2) this.drawNode(pen, node);
  }

  trace(pen, { from, to, through }) {
    const half = BOX.height / 2;
    let x = from.x, y = from.y + half;
    const stops = through?.map((place) => [place.x, place.y, place.y]) ?? [[this.left, from.y + ROW_PITCH, to.y - ROW_PITCH]];
    pen.moveTo(x, y);
    for (const [nextX, enters, leaves] of [...stops, [to.x, to.y, to.y - BOX.height]]) {
      const middle = (y + enters - half) / 2;
      if (this.scale < LEGIBLE_SCALE) pen.lineTo(nextX, enters - half);
      else pen.bezierCurveTo(x, middle, nextX, middle, nextX, enters - half);
      pen.lineTo((x = nextX), (y = leaves + half));
    }
  }

  drawNode(pen, node) {
    const width = Math.max(BOX.width, 3 / this.scale), x = node.x - width / 2, y = node.y - BOX.height / 2;
    pen.globalAlpha = this.found && !this.found.has(node) && !this.picked.has(node) ? 0.3 : 1;
    pen.fillStyle = node.colour;
    if (this.picked.has(node)) pen.strokeRect(x - 1, y - 1, width + 2, BOX.height + 2);
    pen.fillRect(x, y, width, Math.max(BOX.height, 1 / this.scale));
    if (this.scale < LEGIBLE_SCALE) return;
    const cut = (text, room) => (text.length > room ? `${text.slice(0, room - 1)}\u2026` : text);
    pen.fillStyle = "#fff";
    pen.font = "600 12px system-ui, sans-serif";
    pen.fillText(cut(node.label, 21), node.x, node.y - 3, width - 8);
    pen.font = "11px system-ui, sans-serif";
    pen.fillText(cut(node.caption, 25), node.x, node.y + 11, width - 8);
    pen.fillStyle = "#ffd666";
    if (node.heat) pen.fillRect(x, y + BOX.height - 3, width * node.heat, 3);
  }
}
