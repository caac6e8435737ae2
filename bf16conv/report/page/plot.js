// One SVG chart: axes, marks, and a cursor that names the nearest point. Text only ever goes in as textContent.
const BROKEN = Number.MAX_VALUE;
const ZERO_GAP = 24;  // pixels

function element(parent, tag, attributes = {}, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return parent.appendChild(made);
}

function percent(value) {
  return value === BROKEN ? "broken" : `${Number((100 * value).toPrecision(3)).toLocaleString("en", {maximumFractionDigits: 12})}%`;
}

// An axis is {low, high, title, format, isLog, isWhole, hasZero}. Values beyond it are drawn at its ends.
// A logarithmic one has no place for 0, so with `hasZero` that gets a line of its own, before the rest starts.
function scale(axis, start, to) {
  const warp = axis.isLog ? Math.log10 : value => value;
  const low = warp(axis.low), span = warp(axis.high) - low || 1;
  const from = axis.hasZero ? start + Math.sign(to - start) * ZERO_GAP : start;
  return value => axis.hasZero && value === 0 ? start : from + (to - from) * Math.min(Math.max((warp(value) - low) / span, 0), 1);
}

function ticks(axis, most) {
  const [low, high] = axis.isLog ? [Math.log10(axis.low), Math.log10(axis.high)] : [axis.low, axis.high];
  const least = (high - low || 1) / most, power = 10 ** Math.floor(Math.log10(least));
  let step = power * [1, 2, 5, 10].find(factor => factor * power >= least);
  if (axis.isLog || axis.isWhole) step = Math.max(step, 1);
  const first = Math.ceil(low / step - 1e-9), count = Math.floor(high / step + 1e-9) - first + 1;
  const found = Array.from({length: count}, (_, i) => axis.isLog ? 10 ** ((first + i) * step) : (first + i) * step);
  return axis.hasZero ? [0, ...found] : found;
}

function logAxis(values, title, format) {
  const sizes = values.filter(value => value > 0 && value < BROKEN).map(Math.log10);
  const low = Math.floor(sizes.reduce((a, b) => Math.min(a, b), sizes[0] ?? -3));
  const high = Math.ceil(sizes.reduce((a, b) => Math.max(a, b), low + 1));
  return {low: 10 ** Math.max(low, high - 9), high: 10 ** high, title, format, isLog: true, hasZero: values.includes(0)};
}

// `points` are {x, y, label}, in the order of x. `marks(svg, x, y, area)` draws, and `choose(point)` hears a click.
class Plot {
  constructor(host, {height, xAxis, yAxis, points, marks, choose = () => {}}) {
    Object.assign(this, {host, height, xAxis, yAxis, points, marks, index: -1});
    this.svg = element(host, "svg", {"aria-hidden": true});
    this.readout = Object.assign(host.appendChild(document.createElement("p")), {className: "readout", ariaLive: "polite"});
    this.svg.addEventListener("pointermove", event => this.point(this.nearest(event)));
    this.svg.addEventListener("click", event => {
      this.point(this.nearest(event));
      choose(points[this.index]);
    });
    host.addEventListener("keydown", event => {
      if (event.altKey || event.ctrlKey || event.metaKey) return;  // the browser's, such as Back
      const leap = Math.ceil(points.length / 20);
      const move = {ArrowRight: 1, ArrowLeft: -1, PageDown: leap, PageUp: -leap, End: Infinity, Home: -Infinity}[event.key];
      if (move) this.point(Math.min(Math.max(this.index + move, 0), points.length - 1));
      else if (event.key === "Enter" && this.index >= 0) choose(points[this.index]);
      else return;
      event.preventDefault();
    });
    this.draw();
    new ResizeObserver(() => requestAnimationFrame(() => host.clientWidth === this.width || this.draw())).observe(host);
  }

  draw() {
    const {svg, xAxis, yAxis, height} = this, width = this.width = this.host.clientWidth || 600;
    const yTicks = ticks(yAxis, height / 45), widest = Math.max(3, ...yTicks.map(tick => yAxis.format(tick).length));
    const area = {left: 26 + 7 * widest, right: width - 18, top: 18, bottom: height - 36};
    const x = this.x = scale(xAxis, area.left, area.right), y = this.y = scale(yAxis, area.bottom, area.top);
    svg.replaceChildren();
    svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
    for (const tick of yTicks) {
      element(svg, "line", {class: "grid", x1: area.left, x2: area.right, y1: y(tick), y2: y(tick)});
      element(svg, "text", {x: area.left - 6, y: y(tick) + 4, "text-anchor": "end"}, yAxis.format(tick));
    }
    for (const tick of ticks(xAxis, (area.right - area.left) / 60)) {
      element(svg, "line", {class: "grid", x1: x(tick), x2: x(tick), y1: area.bottom, y2: area.bottom + 4});
      element(svg, "text", {x: x(tick), y: area.bottom + 16, "text-anchor": "middle"}, xAxis.format(tick));
    }
    element(svg, "text", {x: (area.left + area.right) / 2, y: height - 4, "text-anchor": "middle"}, xAxis.title);
    const upright = `translate(11 ${(area.top + area.bottom) / 2}) rotate(-90)`;
    element(svg, "text", {transform: upright, "text-anchor": "middle"}, yAxis.title);
    this.marks(svg, x, y, area);
    this.cursor = element(svg, "circle", {class: "cursor", r: 6, visibility: "hidden"});
    if (this.index >= 0) this.point(this.index);
  }

  // Mostly by x. Where many points share a pixel, the height decides, so that a spike can be picked.
  // A label stands beside its point, and so names it.
  nearest(event) {
    if (event.target.dataset.x) return this.indexOf(Number(event.target.dataset.x));
    const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(this.svg.getScreenCTM().inverse());
    const distances = this.points.map(p => Math.hypot(this.x(p.x) - at.x, (this.y(p.y) - at.y) / 12));
    return distances.reduce((best, distance, index) => distance < distances[best] ? index : best, 0);
  }

  indexOf(x) {
    return this.points.findIndex(point => point.x === x);
  }

  point(index) {
    const {x, y, label} = this.points[this.index = index];
    for (const [name, value] of Object.entries({cx: this.x(x), cy: this.y(y), visibility: "visible"})) {
      this.cursor.setAttribute(name, value);
    }
    this.readout.textContent = label;
  }
}

function drawLine(svg, points, x, y) {
  const sound = points.filter(point => point.y !== BROKEN), broken = points.filter(point => point.y === BROKEN);
  element(svg, "polyline", {class: "line", points: sound.map(p => `${x(p.x).toFixed(1)},${y(p.y).toFixed(1)}`).join(" ")});
  if (points.length <= 120) for (const p of sound) element(svg, "circle", {class: "dot", cx: x(p.x), cy: y(p.y), r: 3});
  if (!broken.length) return;
  element(svg, "path", {class: "broken", d: broken.map(p => `M${x(p.x) - 2} ${y(BROKEN)}h4v5h-4z`).join("")});
  element(svg, "text", {class: "rank", x: x(Infinity), y: y(BROKEN) + 18, "text-anchor": "end"}, "NaN, Inf or a new shape");
}
