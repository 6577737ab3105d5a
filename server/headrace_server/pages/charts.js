// Charts, drawn by uPlot. The values at one place stand below each chart, where a mouse, a finger or the arrow keys
// choose the place, and where no name can run off the screen.

const [HEIGHT, COLOURS, LISTED_SERIES] = [176, 12, 24];
const FONT = "11px system-ui, sans-serif";
const ROUND_STEPS = Array.from({ length: 22 }, (_, at) => [1, 2, 5].map((own) => Number(`${own}e${at - 6}`))).flat();
const WHOLE_STEPS = ROUND_STEPS.filter((step) => step >= 1);
const darkTheme = matchMedia("(prefers-color-scheme: dark)");

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const colour = (number) => (number < COLOURS ? themed(`c${number}`) : `hsl(${(number * 137.5 + 270) % 360} 50% 55%)`);
const faded = (solid) => (solid.startsWith("#") ? `${solid}26` : solid.replace(")", " / 15%)"));
const shareTick = (share) => `${precise(100 * share)}%`;

// A chart's `spec` has:
//   xs, series    Each series is {name, values}. With `held`, a value lasts to the next x, and `xs` has one more.
//   stacked       The series are shares that add up to 1.
//   spread        [lows, highs], drawn as a band around the only series.
//   marks         Each is {step, text}, and is drawn as a dashed line.
//   label, formatX, formatY, formatValue, stepsX, range, least, first
class Chart extends HTMLElement {
  connectedCallback() {
    if (this.area) return;
    this.cursor = el("div.cursor");
    this.area = el("div.plot", { role: "slider", tabindex: 0, "aria-label": this.spec.title }, this.cursor);
    this.append(this.area, (this.readout = el("div.readout")));
    this.area.onpointerdown = this.area.onpointermove = ({ clientX, pointerType }) => {
      this.hovered = pointerType === "mouse" ? clientX : null;
      this.choose(this.xAt(clientX));
    };
    this.area.onpointerleave = ({ pointerType }) => {
      this.hovered = null;
      if (pointerType === "mouse" && document.activeElement !== this.area) this.choose(null);
    };
    this.area.onblur = () => this.choose(null);
    this.area.onkeydown = (event) => this.press(event);
    new ResizeObserver(() => this.draw()).observe(this.area);
    this.draw();
  }

  connectedMoveCallback() {}

  disconnectedCallback() {
    queueMicrotask(() => this.isConnected || this.plot?.destroy()); // unless it was only moved
  }

  show(spec) {
    this.spec = spec;
    this.plot?.batch(() => this.plot.setData(plotData(spec)));
    this.choose(this.hovered ? this.xAt(this.hovered) : this.chosen);
  }

  draw() {
    const look = `${this.area.clientWidth} ${darkTheme.matches}`;
    if (!this.area.clientWidth || look === this.look) return;
    this.plot?.destroy();
    this.look = look;
    this.plot = new uPlot(plotOptions(this), plotData(this.spec), this.area);
    queueMicrotask(() => this.choose(this.chosen)); // once uPlot has its scales
  }

  xAt(clientX) {
    return this.plot.posToVal(clientX - this.plot.over.getBoundingClientRect().left, "x");
  }

  middle(at) {
    const { xs, held } = this.spec;
    return held ? (xs[at] + xs[at + 1]) / 2 : xs[at];
  }

  press(event) {
    const count = this.spec.series[0].values.length;
    const moves = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1, Home: -count, End: count };
    const move = { ...moves, PageDown: -10, PageUp: 10 }[event.key];
    if (!move || !count || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.hovered = null;
    this.choose(this.middle(Math.max(0, Math.min(count - 1, this.at + move))));
  }

  choose(x = null) {
    const { xs, held, series, first = 0, label } = this.spec;
    const count = series[0].values.length;
    if (!count || !this.plot) return updateChildren(this.readout, [el("b", "Nothing is measured yet.")]);
    const passed = series[0].values.filter((_, at) => at && x >= (held ? xs[at] : (xs[at - 1] + xs[at]) / 2)).length;
    [this.chosen, this.at] = [x, x === null ? first : passed];
    this.cursor.hidden = x === null;
    this.cursor.style.left = `${this.plot.over.offsetLeft + this.plot.valToPos(this.middle(this.at), "x")}px`;
    updateChildren(this.readout, [el("b", label(this.at)), ...valuesAt(this.spec, this.at)]);
    const text = [...this.readout.children].map((part) => part.textContent).join(", ");
    const values = { min: 0, max: count - 1, now: this.at, text };
    for (const [name, value] of Object.entries(values)) this.area.setAttribute(`aria-value${name}`, value);
  }
}
customElements.define("headrace-chart", Chart);
darkTheme.addEventListener("change", () => document.querySelectorAll("headrace-chart").forEach((chart) => chart.draw()));

function chart(title, detail, spec) {
  const made = Object.assign(new Chart(), { spec: { title, formatX: whole, formatY: short, marks: [], ...spec } });
  return titled(title, detail, made);
}

// Of very many series, those that are largest here are listed.
function valuesAt({ xs, series, spread, marks, formatY, formatValue = formatY }, at) {
  const ranked = [...series].sort((one, other) => other.values[at] - one.values[at]);
  const listed = new Set(ranked.slice(0, LISTED_SERIES));
  const keys = series.map((own, number) => {
    if (!listed.has(own)) return null;
    const swatch = el("span.swatch");
    swatch.style.color = colour(number);
    return el("span.key", swatch, `${own.name}: ${formatValue(own.values[at])}`);
  });
  const [low, high] = spread?.map((values) => values[at]) ?? [];
  return present([
    keys,
    series.length > listed.size && el("span.key", `and ${whole(series.length - listed.size)} with less`),
    low !== high && el("span.key", `least ${whole(low)}, most ${whole(high)}`),
    marks.filter(({ step }) => step >= xs[at] && step < (xs[at + 1] ?? Infinity)).map(({ text }) => el("i.key", text)),
  ]);
}

// uPlot paints in order, so the top of a stack comes first.
function plotData({ xs, series, held, stacked, spread = [] }) {
  let sums = series[0].values.map(() => 0);
  const lines = series.map(({ values }) => (stacked ? (sums = values.map((value, at) => value + sums[at])) : values));
  return [xs, ...[...(stacked ? lines.reverse() : lines), ...spread].map((own) => (held ? [...own, own.at(-1)] : own))];
}

function plotOptions(chart) {
  const { series, held, stacked, spread, least = 0, stepsX = WHOLE_STEPS } = chart.spec;
  const common = { points: { show: false }, ...(held && { paths: uPlot.paths.stepped({ align: 1 }) }) };
  const isFilled = series.length <= 2 && !spread;
  const lines = series.map((_, number) =>
    stacked
      ? { ...common, width: 0, fill: colour(series.length - 1 - number) }
      : { ...common, width: 1.8, stroke: colour(number), fill: isFilled ? faded(colour(number)) : undefined },
  );
  const axis = (format) => ({
    ...{ font: FONT, stroke: themed("faint"), ticks: { show: false }, grid: { stroke: themed("line"), width: 1 } },
    values: (_, ticks) => ticks.map(chart.spec[format]),
  });
  const top = (most) => (stacked ? 1 : uPlot.rangeNum(0, Math.max(least, most ?? 0) || 1, 0.05, true)[1]);
  return {
    ...{ width: chart.area.clientWidth, height: HEIGHT, padding: [16, 18, 0, 0] },
    ...{ legend: { show: false }, cursor: { show: false } },
    scales: {
      x: { time: false, range: () => chart.spec.range ?? [chart.spec.xs[0], chart.spec.xs.at(-1)] },
      y: { range: (_, __, most) => [0, top(most)] },
    },
    axes: [
      { ...axis("formatX"), size: 26, gap: 9, space: chart.spec.spaceX ?? 40, incrs: stepsX, grid: { show: false } },
      { ...axis("formatY"), size: 48, space: 24, incrs: ROUND_STEPS },
    ],
    series: [{}, ...lines, ...(spread ?? []).map(() => ({ ...common, width: 0, stroke: "transparent" }))],
    bands: spread ? [{ series: [3, 2], fill: faded(colour(0)).replace(/26$/, "40") }] : [],
    hooks: { draw: [(plot) => annotate(plot, chart.spec)] },
  };
}

// Draws the marks, each with its text where that has room, and writes a stacked series' name where it has most.
function annotate(plot, { xs, series, stacked, marks }) {
  const [pen, ratio] = [plot.ctx, uPlot.pxRatio];
  const [top, height] = [plot.bbox.top / ratio, plot.bbox.height / ratio];
  const atX = (x) => plot.valToPos(x, "x", true) / ratio;
  pen.save();
  pen.scale(ratio, ratio);
  Object.assign(pen, { font: FONT, textAlign: "left", textBaseline: "middle", lineWidth: 1, lineJoin: "round" });
  pen.strokeStyle = pen.fillStyle = themed("faint");
  pen.setLineDash([3, 3]);
  let free = 0;
  for (const { step, text, brief = text } of marks) {
    pen.stroke(new Path2D(`M${Math.round(atX(step)) + 0.5} ${top - 3} v${height + 3}`));
    const width = pen.measureText(brief).width;
    const left = Math.max(0, Math.min(atX(step) - width / 2, plot.width - width));
    if (left < free) continue;
    pen.fillText(brief, left, top - 9);
    free = left + width + 10;
  }
  pen.setLineDash([]);
  Object.assign(pen, { textAlign: "center", lineWidth: 3, strokeStyle: themed("card"), fillStyle: themed("text") });
  for (const { name, values } of stacked && series.length > 2 ? series : []) {
    const first = values.findIndex((share) => share > 0.9);
    const stop = [...values, 0].findIndex((share, at) => at > first && share <= 0.9);
    const [left, right] = [atX(xs[first]), atX(xs[stop])];
    if (first < 0 || right - left < 9) continue;
    const text = name.length > 22 ? `${name.slice(0, 12)}…${name.slice(-9)}` : name;
    pen.save();
    pen.translate((left + right) / 2, top + height / 2);
    if (pen.measureText(text).width > right - left) pen.rotate(-Math.PI / 2);
    pen.strokeText(text, 0, 0);
    pen.fillText(text, 0, 0);
    pen.restore();
  }
  pen.restore();
}
