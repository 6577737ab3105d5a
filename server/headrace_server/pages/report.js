// The report of `headrace plan --html`.

const [LISTED_EPOCHS, LISTED_MARKS] = [6, 8];

const WORDS = {
  Slot: "A place for one token in a batch. It holds a real token or padding, and costs the same either way.",
  "Useful compute": "The share of the work that goes to real tokens, not to padding or to waiting for the slowest rank.",
  Rank: "One of the processes that train together. Each takes one batch at a time.",
  Step: "One update of the model, from one or more batches on every rank.",
  Balance: "The slots of the mean batch over those of the largest that the ranks take at the same time.",
  Pass: "Every row of a source, served once.",
  Target: "A term of the loss: a token or a row that the model is asked to predict.",
};

function render(plan) {
  const count = plan.findings.filter(needsALook).length;
  document.title = `${count ? `(${count}) ` : ""}${plan.name}: plan`;
  const partly =
    plan.described_steps === plan.steps ? "" : ` · figures for the first ${counted(plan.described_steps, "step")}`;
  const about = `A Headrace plan for ${counted(plan.ranks, "rank")}${partly} · run ${plan.fingerprint.slice(0, 12)}`;
  const verdict = el(`span.pill.verdict.${toneOf(plan.findings)}`, count ? `${counted(count, "thing")} to look at` : "Looks fine");
  const words = Object.entries(WORDS).map(([word, meaning]) => el("div", el("dt", word), el("dd", meaning)));
  const sources = [sourcesTable(plan), lengthsChart(plan), plan.eval.length && evalTable(plan), lossesTable(plan)];
  main.append(
    ...present([
      el("header.head", el("h1", plan.name), verdict, el("span.last.faint", about)),
      findingsCard(plan.findings),
      card("summary", "In figures", "", planFigures(plan), comparison(plan)),
      card("course", "Over the run", "Point at a chart, touch it or use the arrow keys.", courseCharts(plan), marksTable(plan)),
      plan.changes?.length && card("changes", "Changes", "Each is marked in the charts above.", changesTable(plan.changes)),
      card("sources", "Sources", "", sources),
      plan.suggestions && likenessCard(plan),
      plan.samples?.length && samplesCard(plan.samples),
      plan.proposal && proposalCard(plan.proposal),
      card("words", "Words", "", el("dl", words)),
    ]),
  );
}

function findingsCard(findings) {
  const none = "No findings. The padding, the balance, the rate, the ramp, the mixture and the data were checked.";
  return card("findings", "Findings", "", findings.length ? el("ul", findings.map((own) => findingItem(own))) : el("p", none));
}

function epochsText({ mix, steps, steps_per_epoch: epochs }) {
  if (mix === "weighted") return "mixed by weight";
  const [fewest, most] = [Math.min, Math.max].map((pick) => epochs.reduce((one, other) => pick(one, other)));
  if (most === steps) return "within one epoch"; // which the run may cut short
  if (fewest === most) return `${counted(epochs.length, "epoch")} of ${whole(most)}`;
  if (epochs.length <= LISTED_EPOCHS) return `epochs of ${epochs.map(whole).join(" · ")}`;
  return `${whole(epochs.length)} epochs of ${whole(fewest)} to ${whole(most)}`;
}

function planFigures(plan) {
  const largest = plan.largest_batch;
  const tone = (kind) => (plan.findings.some((own) => own.kind === kind) ? "warn" : "");
  const [rows, width] = largest.shape;
  const columns = largest.widths ? ` in each of ${Object.keys(largest.widths).length} columns at most` : "";
  const shape = rows === largest.rows ? `${counted(rows, "row")} of ${whole(width)} slots${columns}` : `${counted(largest.rows, "row")} packed into one`;
  const where = `It comes at step ${whole(largest.step)} on rank ${largest.rank}, from ${largest.source}.`;
  return [
    el(
      "div.figures",
      figure("Steps", plan.steps === null ? "endless" : whole(plan.steps), epochsText(plan)),
      figure("Tokens", short(plan.tokens), `in ${short(plan.rows)} rows`),
      figure("Padding", percent(plan.padding_share), "of the slots, or places for a token", tone("padding")),
      figure("Balance across ranks", percent(plan.balance), "mean over largest batch", tone("imbalance")),
      figure("Largest batch", largest.shape.map(whole).join(" × "), "rows × slots in each"),
      figure("Cache", size(plan.cache_bytes), "of prepared data"),
    ),
    el("p.largest.faint", `The largest batch has ${shape}: ${whole(largest.slots)} slots, which must fit in memory. ${where}`),
  ];
}

function comparison(plan) {
  const row = (label, share, tone) =>
    el("div.compared", el("span", label), bar(share, tone), el("b.number", percent(share)));
  return titled(
    "Useful compute",
    "the share of the work that goes to real tokens, not to padding or to waiting for the slowest rank",
    row("This plan", plan.useful_compute, ""),
    row("Random batches of as many rows", plan.random_useful_compute, "faint"),
  );
}

const settingsText = (settings) =>
  Object.entries(settings)
    .map(([key, value]) => `${key}: ${typeof value === "object" ? `{${settingsText(value)}}` : value}`)
    .join(", ");

function likenessCard(plan) {
  const variances = plan.sources.length > 1 ? ["length", "source"] : ["length"];
  const row = (label, figures) => [
    label,
    ...variances.map((name) => percent(figures[`${name}_variance_between_steps`])),
    whole(figures.shapes),
    percent(figures.useful_compute),
    `× ${(figures.steps_factor ?? 1).toFixed(2)}`,
  ];
  const trials = plan.suggestions.map((trial) => row(`An epoch with ${settingsText(trial.settings)}`, trial));
  const detail = "The share of each variance that lies between steps is near 0% if every step is a fair sample.";
  const headings = ["plan", ...variances.map((name) => `>variance in ${name}`), ">shapes", ">useful compute", ">steps"];
  const title = "How alike the steps are";
  return card("likeness", title, detail, table(title, headings, [row("This plan", plan), ...trials]));
}

const stepTick = (step) => (step < 10000 ? whole(step) : short(step));
const stepsText = (first, last) => (last > first ? `steps ${whole(first)} to ${whole(last)}` : `step ${whole(first)}`);

// Those of the given kinds, and the changes.
function marksOf({ marks = [], changes = [], described_steps: stop }, ...kinds) {
  const own = marks.filter(({ kind }) => kinds.includes(kind));
  const briefs = own.map((mark) => ({ ...mark, brief: mark.text.replace(/^(epoch .*) begins| becomes/, "$1") }));
  const changed = changes.map(({ step, text }) => ({ step, text: `change: ${text}`, brief: "change" }));
  return [...briefs, ...changed].filter(({ step }) => step < stop).sort((one, other) => one.step - other.step);
}

function courseCharts(plan) {
  const { curves, ramp } = plan;
  const stretches = (xs) => ({ xs, held: true, formatX: stepTick, label: (at) => stepsText(xs[at], xs[at + 1] - 1) });
  const areMeans = curves.steps.length < plan.described_steps;
  const about = present([
    "over all ranks",
    areMeans && "the line is the mean of nearby steps, and the band their least and most",
    ramp && `a ramp takes ${ramp.of} from ${whole(ramp.first)} to ${whole(ramp.last)}`,
  ]);
  const sized = (unit) =>
    chart(`Batch size in ${unit}`, about.join("; "), {
      ...stretches([...curves.steps, plan.described_steps]),
      series: [{ name: areMeans ? `mean ${unit}` : unit, values: curves[unit] }],
      spread: areMeans && curves[`most_${unit}`] ? [curves[`fewest_${unit}`], curves[`most_${unit}`]] : undefined,
      formatValue: (mean) => mean.toLocaleString("en-US", { maximumFractionDigits: 1 }),
      marks: marksOf(plan, ramp ? "ramp" : "epoch"),
    });
  const rate = chart("Learning rate", `the factor on the optimizer's rate${plan.lr ? `: ${plan.lr.text}` : ""}`, {
    ...{ xs: curves.lr_steps, range: [0, plan.described_steps], formatX: stepTick, marks: marksOf(plan, "rate") },
    series: [{ name: "factor", values: curves.lr_factors }],
    label: (at) => `step ${whole(curves.lr_steps[at])}`,
  });
  const mixture = chart("Mixture", `${plan.mix}: each source's share of the ${plan.mix_unit}`, {
    ...stretches(curves.mixture_steps),
    ...{ stacked: true, formatY: shareTick, formatValue: percent, marks: marksOf(plan, "epoch") },
    series: plan.sources.map(({ name }) => ({ name, values: curves.mixture[name] })),
  });
  return el("div.columns", sized("tokens"), sized("rows"), rate, mixture);
}

function marksTable({ marks = [] }) {
  const steps = [...new Set(marks.map(({ step }) => step))];
  const at = (step) => marks.filter((mark) => mark.step === step).map(({ text }) => text);
  const made = table("Marks", ["at step", "what happens"], steps.map((step) => [whole(step), at(step).join("; ")]));
  const open = steps.length <= LISTED_MARKS ? { open: "" } : {};
  return steps.length && el("details.marks", open, el("summary", "What the dashed lines mark"), made);
}

function lengthsChart({ length_edges: edges, sources }) {
  const series = sources.map(({ name, lengths }) => ({ name, values: lengths.shares }));
  const xs = edges.map(Math.log2);
  return chart("Row lengths", "the share of a source's rows in each range of lengths; longer ranges are wider", {
    ...{ xs, series, held: true, formatY: shareTick, formatValue: percent, formatX: (x) => stepTick(2 ** x) },
    range: [Math.floor(xs[0] - (xs.at(-1) - xs[0] < 1)), Math.ceil(xs.at(-1) - 0.05) + 0.05],
    first: series[0].values.indexOf(Math.max(...series[0].values)),
    label: (at) => stepsText(edges[at], edges[at + 1] - 1).replace("step", "length"),
  });
}

const stored = (source) => [source.name, whole(source.files), whole(source.rows), short(source.tokens)];
const changes = (source) => [source.skipped, source.cut].map((counts) => el("span.faint", skippedText(counts) || "–"));

function sourcesTable(plan) {
  const rows = plan.sources.map((source) => [
    ...stored(source),
    ...["median", "p99", "longest"].map((key) => whole(source.lengths[key])),
    source.served_steps === null ? el("span.warn", "never") : (source.served_steps?.map(whole).join(" to ") ?? "–"),
    source.passes.toFixed(2),
    percent(source.share),
    source.useful_compute === null ? "–" : percent(source.useful_compute),
    ...changes(source),
  ]);
  const headings = [">median length", ">99% within", ">longest", ">in steps", ">passes", `>share of ${plan.mix_unit}`, ">useful compute"];
  return table("Sources", ["source", ">files", ">rows", ">tokens", ...headings, "rows skipped", "rows cut"], rows);
}

function evalTable(plan) {
  const rows = plan.eval.map((set) => [...stored(set), whole(set.steps), ...changes(set)]);
  return table("Evaluation sets", ["evaluation set", ">files", ">rows", ">tokens", ">steps", "rows skipped", "rows cut"], rows);
}

function lossesTable(plan) {
  const rows = [...plan.sources, ...plan.eval].flatMap((source) =>
    Object.entries(source.lost ?? {}).map(([reason, lost]) => [
      source.name,
      whole(source.skipped[reason] ?? source.cut[reason]),
      reason in source.cut ? reason : `skipped (${reason.replace("_", " ")})`,
      `${whole(lost.tokens)} (${percent(lost.token_share)})`,
      `${whole(lost.targets)} (${percent(lost.target_share)})`,
    ]),
  );
  return rows.length && table("What is lost", ["in each pass over", ">rows", "are", ">tokens lost", ">targets lost"], rows);
}

// Line ends and other control characters are spelt out, as they are part of what the model sees.
const visible = (text) =>
  text.replace(/[\p{Cc}\p{Bidi_Control}]/gu, (found) =>
    found === "\n" ? "↵\n" : `\\u${found.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

function sample(row) {
  const place = `${row.eval ? "evaluation set " : ""}${row.source}, row ${row.id}${row.offset ? ` from ${row.offset}` : ""}`;
  const marked = [...new Set(row.spans.map((span) => span.column))];
  const line = (name, parts) => el("p.row", name && el("span.faint", `${name}: `), parts);
  const part = (span, at) => [
    at && !span.decoded ? " " : null,
    el(span.trained ? "mark" : "span", visible(span.text)),
  ];
  const values = Object.entries(row.columns).filter(([, value]) => !(marked.length && Array.isArray(value)));
  return titled(
    place,
    `length ${whole(row.length)}, ${counted(row.targets, "target")}`,
    marked.map((name) => line(name, row.spans.filter((span) => span.column === name).flatMap(part))),
    row.text && !row.spans.some((span) => span.decoded) ? line(null, visible(row.text)) : null,
    values.filter(([name]) => !marked.includes(name)).map(([name, value]) => line(name, visible(String(value ?? "–")))),
  );
}

const samplesCard = (samples) =>
  card("samples", "Rows", "Tokens that are trained on are highlighted and underlined.", samples.map(sample));

function proposalCard({ buckets, shares, useful_compute: useful }) {
  const lines = buckets.map(
    ({ length, rows }, at) => `    - {length: ${length}, rows: ${rows}}  # ${percent(shares[at])} of the rows`,
  );
  const detail = `At most ${percent(useful)} useful compute: this leaves out the short batches and dummies that end an epoch.`;
  return card("proposal", "Proposed buckets", detail, el("pre", ["batch:", "  buckets:", ...lines].join("\n")));
}

render(embedded);
