// What both pages are built from. Strings become text nodes and never markup.

const main = document.querySelector("main");
const embedded = JSON.parse(document.getElementById("data").textContent);

// "p.note.bad" makes a paragraph with two classes. A plain object among the children gives attributes, and a `key`.
function el(kind, ...children) {
  const [tag, ...classes] = kind.split(".").filter(Boolean);
  const made = document.createElement(tag);
  if (classes.length) made.classList.add(...classes);
  const { key, ...attributes } = children.find((child) => child?.constructor === Object) ?? {};
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.key = key;
  made.append(...present(children));
  return made;
}

const present = (children) => children.flat(3).filter((child) => typeof child === "string" || child instanceof Node);

const whole = (number) => Math.round(number).toLocaleString("en-US");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const precise = (number) => String(Number(number.toPrecision(3)));

function short(amount) {
  const [unit, scale] =
    [
      ["T", 1e12],
      ["B", 1e9],
      ["M", 1e6],
      ["k", 1e3],
    ].find(([, own]) => amount >= 0.9995 * own) ?? [];
  return unit ? `${precise(amount / scale)} ${unit}` : precise(amount);
}

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  return power ? `${(bytes / 1000 ** power).toFixed(1)} ${" kMGT"[power]}B` : `${Math.round(bytes)} B`;
}

function duration(seconds) {
  const [unit, scale] = [
    ["days", 86400],
    ["h", 3600],
    ["min", 60],
  ].find(([, own]) => seconds >= 2 * own) ?? ["s", 1];
  return `${Math.round(Math.max(0, seconds) / scale)} ${unit}`;
}

const skippedText = (counts) =>
  Object.entries(counts)
    .map(([reason, count]) => `${whole(count)} ${reason.replace("_", " ")}`)
    .join(", ");

const figure = (label, value, detail, tone = "") =>
  el("div.figure", el("span", label), el(`b.${tone}`, value), el("span", detail));

const titled = (title, detail, ...body) =>
  el("div.stack", { key: title }, el("div.head", el("h3", title), el("span.key", detail)), ...body);

const card = (kind, title, detail, ...body) =>
  el(`section.${kind}.card`, el("div.head", el("h2", title), detail && el("span.faint", detail)), ...body);

const TONES = { critical: "bad", warning: "warn", info: "faint" };
const needsALook = ({ severity }) => severity !== "info";
const toneOf = (findings) => TONES[findings.find(needsALook)?.severity] ?? "good"; // the gravest comes first
const withCode = (text) => text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? el("code", part) : part));

// `about` names what the finding is about.
const findingItem = ({ kind, severity, text, remedy, setting }, key, ...about) =>
  el(
    `li.finding.${TONES[severity]}`,
    { key, "data-kind": kind },
    el("div.head", el("span.pill", `${severity}: ${kind.replace("_", " ")}`), about),
    el("p.what", withCode(text)),
    remedy && el("p.remedy", withCode(remedy)),
    setting && el("p.setting", el("code", setting)),
  );

// `mark` is a second share, drawn as a tick.
function bar(share, tone = "", mark = null) {
  const [filled, tick] = [el("i"), mark === null ? null : el("u")];
  filled.style.width = percent(Math.min(1, share));
  if (tick) tick.style.left = percent(mark);
  return el(`div.bar.${tone}`, filled, tick);
}

const lengthText = (steps) => (steps === null ? "endless" : whole(steps));

// With a `position`, those that the run has not reached are faint.
function changesTable(changes, position = Infinity) {
  const rows = changes.map(({ step, text, steps, steps_before: before, skipped_rows: skipped }) => [
    whole(step),
    el(`span.${step < position ? "" : "faint"}`, text),
    before === steps ? "–" : `${lengthText(before)} → ${lengthText(steps)}`,
    skipped ? whole(skipped) : "–",
  ]);
  return table("Changes", ["from step", "change", ">steps of the run", ">rows skipped"], rows);
}

// A heading that begins with ">" is that of a column of numbers, and one with "~" is only for screen readers. The
// first column names the rows, and stays in view while the others scroll.
function table(label, headings, rows) {
  const kind = (column) => (headings[column].startsWith(">") ? "number" : "");
  const heading = (text, column) =>
    el(`th.${kind(column)}`, { scope: "col" }, el(`span.${text[0] === "~" ? "unseen" : ""}`, text.replace(/^[>~]/, "")));
  const cell = (content, column) =>
    column ? el(`td.${kind(column)}`, content) : el("th", { scope: "row" }, el("div.name", content));
  const body = rows.map((row) => el("tr", { key: row.key }, row.map(cell)));
  const made = el("table", el("thead", el("tr", headings.map(heading))), el("tbody", body));
  return el("div.scroll", { key: label, role: "group", tabindex: 0, "aria-label": label }, made);
}

const keyed = (key, row) => Object.assign(row, { key });
