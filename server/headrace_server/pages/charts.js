// Line and stacked charts in SVG, drawn at the size they are shown.

const MARGIN = { left: 46, right: 8, top: 8, bottom: 20 };
const COLOURS = 8;

function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

function coloured(node, number) {
  node.style.color = `var(--c${number % COLOURS})`;
  return node;
}

const swatch = (number) => coloured(el("span.swatch"), number);

function roundStep(span, count) {
  const power = 10 ** Math.floor(Math.log10(span / count));
  return power * [1, 2, 5, 10].find((factor) => factor * power * count >= span * 0.999);
}

function multiples(step, low, high) {
  const first = Math.ceil(low / step - 1e-9);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, number) => (first + number) * step);
}

function linearTicks(low, high, count) {
  return multiples(Math.max(1, roundStep(high - low || 1, count)), low, high);
}

function logTicks(low, high, count) {
  const powers = multiples(1, Math.log2(low), Math.log2(high));
  return powers.filter((power) => power % Math.ceil(powers.length / count) === 0).map((power) => 2 ** power);
}

// `series` are {name, values}. With `held`, a value lasts from its x to the next, and `xs` has one more than it.
function chart(title, xs, series, options) {
  const plot = el("div.chart");
  new ResizeObserver(() => plot.clientWidth && draw(plot, title, xs, series, options)).observe(plot);
  const keys = series.length > 1 ? series.map(({ name }, number) => el("span.key", swatch(number), name)) : [];
  return el("div.stack", el("div.head", el("h3", title), el("span.key", options.detail), keys), plot);
}

function draw(plot, title, xs, series, options) {
  const { formatX = whole, formatY = short, ticksX = linearTicks, log, held, stacked, least = 0 } = options;
  const [width, height] = [plot.clientWidth, plot.clientHeight];
  const [left, right, floor] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
  const [low, high] = options.range ?? [xs[0], xs.at(-1)];
  const highest = stacked ? 1 : Math.max(least, ...series.map(({ values }) => Math.max(...values))) || 1;
  const stepY = stacked ? 0.25 : roundStep(highest, 4);
  const top = Math.ceil(highest / stepY - 1e-9) * stepY;
  const warp = log ? Math.log : Number;
  const atX = (x) => left + ((warp(x) - warp(low)) / (warp(high) - warp(low) || 1)) * (right - left);
  const atY = (y) => floor - (y / top) * (floor - MARGIN.top);
  const points = (values) =>
    values.flatMap((value, at) => (held ? [xs[at], xs[at + 1]] : [xs[at]]).map((x) => `${atX(x)},${atY(value)}`));

  const svg = shape("svg", { width, height, role: "img", "aria-label": title });
  for (const y of multiples(stepY, 0, top)) {
    svg.append(shape("line", { class: "grid", x1: left, x2: right, y1: atY(y), y2: atY(y) }));
    svg.append(shape("text", { x: left - 6, y: atY(y) + 4, "text-anchor": "end" }, formatY(y)));
  }
  for (const x of (log ? logTicks : ticksX)(low, high, Math.max(2, width / 80))) {
    const anchor = atX(x) > right - 15 ? "end" : "middle";
    svg.append(shape("text", { x: atX(x), y: height - 4, "text-anchor": anchor }, formatX(x)));
  }
  let below = series[0].values.map(() => 0);
  series.forEach(({ values }, number) => {
    const above = values.map((value, at) => value + below[at]);
    const outline = [...points(above), ...points(below).reverse()].join(" ");
    const layer = coloured(shape("g", {}), number);
    layer.append(shape("polygon", { class: stacked ? "band" : "fill", points: outline }));
    if (stacked) below = above;
    else layer.append(shape("polyline", { class: "line", points: points(values).join(" ") }));
    svg.append(layer);
  });

  const [cursor, tip] = [shape("line", { class: "cursor", y1: MARGIN.top, y2: floor }), el("div.tip")];
  const middles = series[0].values.map((_, at) => (atX(xs[at]) + atX(xs[held ? at + 1 : at])) / 2);
  const label = options.label ?? ((at) => formatX(xs[at]));
  plot.onpointermove = ({ clientX }) => {
    const distances = middles.map((x) => Math.abs(clientX - plot.getBoundingClientRect().left - x));
    const at = distances.indexOf(Math.min(...distances));
    if (at < 0) return;
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, middles[at]);
    svg.append(cursor);
    const lines = series.map(({ name, values }, number) =>
      el("div", swatch(number), `${name}: ${formatY(values[at])}`),
    );
    tip.replaceChildren(el("b", label(at)), ...lines);
    const onLeft = middles[at] > width / 2;
    tip.style.left = onLeft ? "" : `${middles[at] + 10}px`;
    tip.style.right = onLeft ? `${width - middles[at] + 10}px` : "";
  };
  plot.onpointerleave = () => (cursor.remove(), tip.replaceChildren());
  plot.replaceChildren(svg, tip);
}

const shareTick = (share) => `${precise(100 * share)}%`;
