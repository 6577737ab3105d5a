// What both pages are built from. Strings become text nodes and never markup.
"use strict";

const main = document.querySelector("main");
const embedded = JSON.parse(document.getElementById("data").textContent);

// "p.note.bad" makes a paragraph with two classes.
function el(kind, ...children) {
  const [tag, ...classes] = kind.split(".").filter(Boolean);
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...present(children));
  return made;
}

const present = (children) => children.flat(2).filter((child) => typeof child === "string" || child instanceof Node);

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
  el("div.stack", el("div.head", el("h3", title), el("span.key", detail)), ...body);

// `mark` is a second share, drawn as a tick.
function bar(share, tone = "", mark = null) {
  const [filled, tick] = [el("i"), mark === null ? null : el("u")];
  filled.style.width = percent(Math.min(1, share));
  if (tick) tick.style.left = percent(mark);
  return el(`div.bar.${tone}`, filled, tick);
}

// A heading that begins with ">" is that of a column of numbers.
function table(headings, rows) {
  const cell = (tag) => (content, column) => el(`${tag}.${headings[column].startsWith(">") ? "number" : ""}`, content);
  const head = el("tr", headings.map((heading) => heading.replace(/^>/, "")).map(cell("th")));
  const body = rows.map((row) => el("tr", row.map(cell("td"))));
  return el("div.scroll", el("table", el("thead", head), el("tbody", body)));
}
