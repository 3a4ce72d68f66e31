"use strict";
// The figures of a check: its loss against the reference, and its errors against their limits.

// Figures are drawn at the size at which they are shown, since scaling would shrink their labels.
let width = 600;

function fitPlots(pixels) {
  width = Math.round(pixels);
}

// Every how many points a label fits.
function labelStep(count) {
  return Math.ceil(count / Math.max(1, Math.floor(width / 56)));
}

function scientific(value) {
  return value == null ? "not finite" : value.toExponential(1).replace("e+", "e");
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function caption(x, y, words, anchor = "middle", tone = "") {
  return shape("text", { x, y, "text-anchor": anchor, class: tone }, words);
}

function figure(kind, height, words, shapes) {
  const drawing = shape("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": words }, ...shapes);
  return element("figure", kind, element("figcaption", "", words), drawing);
}

function scale(low, high, from, to) {
  return (value) => from + ((value - low) / (high - low || 1)) * (to - from);
}

function errorPlot({ what, error, limit, plain }) {
  const logs = [error, limit, plain].filter((value) => value > 0).map(Math.log10);
  const low = Math.floor(Math.min(...logs, 0) - 0.5);
  const high = Math.ceil(Math.max(...logs, low) + 0.5);
  const along = scale(low, high, 24, width - 24);
  const x = (value) => along(value == null ? high : Math.max(low, Math.log10(Math.max(value, 0))));
  const past = error == null || error > limit;
  const shapes = [
    shape("rect", { x: x(limit), y: 18, width: along(high) - x(limit), height: 16, class: "beyond" }),
    shape("line", { x1: along(low), x2: along(high), y1: 26, y2: 26, class: "rule" }),
    shape("line", { x1: x(limit), x2: x(limit), y1: 15, y2: 37, class: "limit" }),
    caption(x(limit), 11, "limit"),
  ];
  for (let power = low; power <= high; power += labelStep(high - low)) {
    shapes.push(shape("line", { x1: along(power), x2: along(power), y1: 22, y2: 30, class: "rule" }));
    shapes.push(caption(along(power), 49, `1e${power}`));
  }
  if (plain != null) shapes.push(shape("circle", { cx: x(plain), cy: 26, r: 7, class: "plain" }));
  shapes.push(shape("circle", { cx: x(error), cy: 26, r: 4.5, class: past ? "past" : "within" }));
  const against = `${past ? "past" : "within"} the limit of ${scientific(limit)}`;
  const words = `● Error of ${what}: ${scientific(error)}, ${against}`;
  return figure("error-plot", 54, plain == null ? words : `${words}. ○ A plain run: ${scientific(plain)}`, shapes);
}

function lossPlot({ seen, reference }) {
  const finite = [...seen, ...reference].filter((value) => value != null);
  const low = finite.reduce((a, b) => Math.min(a, b), finite[0] ?? 0);
  const high = finite.reduce((a, b) => Math.max(a, b), finite[0] ?? 1);
  const steps = Math.max(seen.length, reference.length);
  const x = scale(0, steps - 1, 62, width - 24);
  const y = scale(low, high, 116, 12);
  const shapes = [];
  for (const value of new Set([low, (low + high) / 2, high])) {
    shapes.push(shape("line", { x1: 56, x2: width - 18, y1: y(value), y2: y(value), class: "rule" }));
    shapes.push(caption(50, y(value) + 4, value.toPrecision(4), "end"));
  }
  // A loss that is not finite breaks the line, and is marked at the top.
  const line = (losses) =>
    losses.map((loss, at) => (loss == null ? "" : `${losses[at - 1] == null ? "M" : "L"}${x(at)} ${y(loss)}`)).join("");
  shapes.push(shape("path", { d: line(seen), class: "seen" }), shape("path", { d: line(reference), class: "reference" }));
  for (let step = 0; step < steps; step += labelStep(steps)) {
    shapes.push(caption(x(step), 134, String(step + 1)));
  }
  seen.slice(0, 200).forEach((loss, step) => {
    const hint = shape("title", {}, `step ${step + 1}: ${loss}, reference ${reference[step]}`);
    const dot = () => shape("circle", { cx: x(step), cy: y(loss), r: 3, class: "dot" }, hint);
    shapes.push(loss == null ? caption(x(step), 12, "✗", "middle", "past") : dot());
  });
  const broken = seen.includes(null) ? "; ✗ is not finite" : "";
  return figure("loss-plot", 140, `Loss at each step: this cell (solid) and the reference (dashed)${broken}`, shapes);
}

function profilePlots({ steps, modules, step }) {
  const key = "● error, — limit, ○ a plain run";
  return [
    steps.length && seriesPlot(steps, `Worst error in each step: ${key}`, true),
    modules.length && seriesPlot(modules, `Gradient of each module in step ${step}, in the model's order: ${key}`, false),
  ].filter(Boolean);
}

// Errors on a logarithmic scale. An error of zero lies on the lowest line, and one that is not finite on the highest.
function seriesPlot(points, words, labelsAll) {
  const logs = points.flatMap(({ error, limit, plain }) => [error, limit, plain]).filter((value) => value > 0).map(Math.log10);
  const high = Math.ceil(Math.max(...logs));
  const low = Math.max(Math.min(Math.floor(Math.min(...logs)), high - 1), high - 9);
  const up = scale(low, high, 126, 12);
  const y = (value) => up(value == null ? high : Math.max(low, Math.log10(value)));
  const slot = (width - 74) / points.length;
  const x = (place) => 56 + slot * (place + 0.5);
  const radius = Math.min(4, Math.max(1.5, slot / 3));
  const shapes = [];
  for (let power = low; power <= high; power += Math.ceil((high - low) / 5)) {
    shapes.push(shape("line", { x1: 56, x2: width - 18, y1: up(power), y2: up(power), class: "rule" }));
    shapes.push(caption(50, up(power) + 4, `1e${power}`, "end"));
  }
  const share = ({ error, limit }) => (error == null ? Infinity : error / limit);
  points.forEach((point, place) => {
    const { what, error, limit, plain } = point;
    const half = Math.min(slot / 2, 24);
    shapes.push(shape("line", { x1: x(place) - half, x2: x(place) + half, y1: y(limit), y2: y(limit), class: "limit" }));
    if (plain != null) shapes.push(shape("circle", { cx: x(place), cy: y(plain), r: radius + 1, class: "plain" }));
    const hint = shape("title", {}, `${what}: ${scientific(error)}, limit ${scientific(limit)}`);
    shapes.push(shape("circle", { cx: x(place), cy: y(error), r: radius, class: share(point) > 1 ? "past" : "within" }, hint));
    if (labelsAll && place % labelStep(points.length) === 0) shapes.push(caption(x(place), 146, what));
  });
  if (!labelsAll) {
    const worst = points.reduce((best, point, place) => (share(point) > share(points[best]) ? place : best), 0);
    const anchor = x(worst) < width / 3 ? "start" : x(worst) > (2 * width) / 3 ? "end" : "middle";
    const name = points[worst].what.slice(-Math.floor(width / 11));
    shapes.push(caption(x(worst) + { start: -5, end: 5, middle: 0 }[anchor], 146, anchor === "end" ? `${name} ▲` : `▲ ${name}`, anchor));
  }
  return figure("series-plot", 152, words, shapes);
}
