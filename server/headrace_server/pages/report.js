// The report of `headrace plan --html`.

const LISTED_EPOCHS = 6;

function render(plan) {
  document.title = `${plan.name}: plan`;
  const partly =
    plan.described_steps === plan.steps ? "" : ` · figures for the first ${counted(plan.described_steps, "step")}`;
  const about = `A Headrace plan for ${counted(plan.ranks, "rank")}${partly}`;
  main.append(
    ...present([
      el(
        "div.head",
        el("h1", plan.name),
        el("span.faint", about),
        el("span.faint.last", `run ${plan.fingerprint.slice(0, 12)}`),
      ),
      plan.warnings.map((warning) => el("p.note.warn", warning)),
      el("section.card", planFigures(plan), comparison(plan)),
      plan.suggestions && likenessCard(plan),
      el("section.card", el("h2", "Over the run"), el("div.columns", courseCharts(plan))),
      el(
        "section.card",
        el("h2", "Sources"),
        sourcesTable(plan),
        lengthsChart(plan),
        plan.eval.length && evalTable(plan),
        lossesTable(plan),
      ),
      plan.samples?.length && samplesCard(plan.samples),
      plan.proposal && proposalCard(plan.proposal),
    ]),
  );
}

function epochsText({ mix, steps_per_epoch: epochs }) {
  if (mix === "weighted") return "mixed by weight";
  const [fewest, most] = [Math.min, Math.max].map((pick) => epochs.reduce((one, other) => pick(one, other)));
  if (fewest === most) return `${counted(epochs.length, "epoch")} of ${whole(most)}`;
  if (epochs.length <= LISTED_EPOCHS) return `epochs of ${epochs.map(whole).join(" · ")}`;
  return `${whole(epochs.length)} epochs of ${whole(fewest)} to ${whole(most)}`;
}

function planFigures(plan) {
  const largest = plan.largest_batch;
  const sequences = largest.widths ? ` in ${Object.keys(largest.widths).length} columns` : "";
  return el(
    "div.figures",
    figure("Steps", plan.steps === null ? "endless" : whole(plan.steps), epochsText(plan)),
    figure("Tokens", short(plan.tokens), `in ${short(plan.rows)} rows`),
    figure("Padding", percent(plan.padding_share), "of the slots served"),
    figure("Balance across ranks", percent(plan.balance), "mean over largest batch"),
    figure(
      "Largest batch",
      largest.shape.map(whole).join(" × "),
      `${whole(largest.slots)} slots${sequences}, at step ${whole(largest.step)}`,
    ),
    figure("Cache", size(plan.cache_bytes), "of prepared data"),
  );
}

function comparison(plan) {
  const row = (label, share, tone) =>
    el("div.compared", el("span", label), bar(share, tone), el("b.number", percent(share)));
  return titled(
    "Useful compute",
    "the cost of the real rows over the cost paid, when every rank waits for the costliest batch",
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
  const trials = plan.suggestions.map((trial) => row(`With ${settingsText(trial.settings)}`, trial));
  const detail = "The share of each variance that lies between steps is near 0% if every step is a fair sample.";
  return el(
    "section.card",
    el("div.head", el("h2", "How alike the steps are"), el("span.faint", detail)),
    table(
      ["", ...variances.map((name) => `>variance in ${name}`), ">shapes", ">useful compute", ">steps"],
      [row("This plan", plan), ...trials],
    ),
  );
}

// The largest sources keep their names and their colours, and the rest are shown as one.
function shownSeries(plan, valuesOf, weightOf) {
  const ranked = [...plan.sources].sort((one, other) => other.share - one.share);
  const others = ranked.length > COLOURS ? ranked.slice(COLOURS - 1) : [];
  const series = plan.sources
    .filter((source) => !others.includes(source))
    .map((source) => ({ name: source.name, values: valuesOf(source) }));
  const summed = (_, at) => others.reduce((sum, source) => sum + valuesOf(source)[at] * weightOf(others), 0);
  return others.length
    ? [...series, { name: `${others.length} others`, values: series[0].values.map(summed) }]
    : series;
}

function courseCharts(plan) {
  const { curves } = plan;
  const edges = [...curves.steps, plan.described_steps];
  const stretches = (xs) => ({
    held: true,
    label: (at) =>
      xs[at + 1] - xs[at] > 1 ? `steps ${whole(xs[at])} to ${whole(xs[at + 1] - 1)}` : `step ${whole(xs[at])}`,
  });
  const mixture = shownSeries(
    plan,
    (source) => curves.mixture[source.name],
    () => 1,
  );
  const sized = (title, name) =>
    chart(title, edges, [{ name, values: curves[name] }], { ...stretches(edges), detail: "over all ranks, by step" });
  return [
    sized("Batch size in tokens", "tokens"),
    sized("Batch size in rows", "rows"),
    chart("Learning rate", curves.lr_steps, [{ name: "factor", values: curves.lr_factors }], {
      detail: "the factor on the optimizer's rate, by step",
      range: [0, plan.described_steps],
      label: (at) => `step ${whole(curves.lr_steps[at])}`,
    }),
    chart("Mixture", curves.mixture_steps, mixture, {
      ...stretches(curves.mixture_steps),
      stacked: true,
      formatY: shareTick,
      detail: `share of the ${plan.mix_unit}, by step`,
    }),
  ];
}

function lengthsChart(plan) {
  const edges = plan.length_edges;
  // Short bins are a whole length wide, and so wider than the rest: their shares are scaled to an even width.
  const widths = edges.slice(1).map((edge, at) => Math.log2(edge / edges[at]));
  const density = (source) => source.lengths.shares.map((share, at) => share / widths[at]);
  return chart(
    "Row lengths",
    edges,
    shownSeries(plan, density, (others) => 1 / others.length),
    {
      held: true,
      log: true,
      formatY: shareTick,
      detail: "share of a source's rows for each doubling of the length",
      label: (at) => `lengths ${whole(edges[at])} to ${whole(edges[at + 1] - 1)}`,
    },
  );
}

const stored = (source) => [source.name, whole(source.files), whole(source.rows), short(source.tokens)];
const changes = (source) => [source.skipped, source.cut].map((counts) => el("span.faint", skippedText(counts) || "–"));

function sourcesTable(plan) {
  const rows = plan.sources.map((source) => [
    ...stored(source),
    ...["median", "p99", "longest"].map((key) => whole(source.lengths[key])),
    source.passes.toFixed(2),
    percent(source.share),
    source.useful_compute === null ? "–" : percent(source.useful_compute),
    ...changes(source),
  ]);
  const headings = [">median", ">99% within", ">longest", ">passes", `>of the ${plan.mix_unit}`, ">useful"];
  return table(["source", ">files", ">rows", ">tokens", ...headings, "rows skipped", "rows cut"], rows);
}

function evalTable(plan) {
  const rows = plan.eval.map((set) => [...stored(set), whole(set.steps), ...changes(set)]);
  return table(["evaluation set", ">files", ">rows", ">tokens", ">steps", "rows skipped", "rows cut"], rows);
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
  return rows.length && table(["in each pass over", ">rows", "are", ">tokens lost", ">targets lost"], rows);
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
  el(
    "section.card.samples",
    el("div.head", el("h2", "Rows"), el("span.faint", "Tokens that are trained on are highlighted and underlined.")),
    samples.map(sample),
  );

function proposalCard({ buckets, shares, useful_compute: useful }) {
  const lines = buckets.map(
    ({ length, rows }, at) => `    - {length: ${length}, rows: ${rows}}  # ${percent(shares[at])} of the rows`,
  );
  const detail = `At most ${percent(useful)} useful compute: this leaves out the short batches and dummies that end an epoch.`;
  return el(
    "section.card",
    el("div.head", el("h2", "Proposed buckets"), el("span.faint", detail)),
    el("pre", ["batch:", "  buckets:", ...lines].join("\n")),
  );
}

render(embedded);
