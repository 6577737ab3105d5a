// The status page. It asks for status.json every two seconds.

const REFRESH_MS = 2000;
const SHOWN_ENDED = 8;
const STARVED_SHARE = 0.05;
const STATE_TONES = { running: "good", finished: "good", stopped: "faint", left: "faint", silent: "bad", lost: "bad" };
const STAGES = { queue: "in the queue", frame: "to build", send: "to send" };

const pill = (state) => el(`span.pill.${STATE_TONES[state]}`, state);
const position = (job) => `${whole(job.step)} of ${job.steps === null ? "an endless run" : whole(job.steps)}`;
const found = (job, kind) => job.findings.find((finding) => finding.kind === kind);

function render(status, problem) {
  const running = status.jobs.filter((job) => job.state === "running");
  const ended = status.jobs.slice(running.length, running.length + SHOWN_ENDED);
  const troubled = running.filter((job) => job.findings.length);
  const ordered = [...troubled, ...running.filter((job) => !job.findings.length)];
  document.title = `${troubled.length ? `(${troubled.length}) ` : ""}Headrace`;
  main.classList.toggle("stale", Boolean(problem));
  main.replaceChildren(
    ...present([
      header(status, running, troubled),
      problem && el("p.note.bad", problem),
      ordered.filter((job) => job.history).map((job) => jobCard(job, status.time)),
      othersCard(ordered.filter((job) => !job.history)),
      status.opening.map(openingCard),
      !running.length && !status.opening.length && idleCard(),
      (ended.length || status.failures.length) && endedCard(ended, status),
      el("div.columns.cards", feedersCard(status), cacheCard(status)),
    ]),
  );
}

function header(status, running, troubled) {
  const link = el("a", "metrics");
  link.href = "metrics";
  const verdict = troubled.length
    ? el("span.pill.warn", troubled.length === 1 ? "1 job needs a look" : `${troubled.length} jobs need a look`)
    : running.length && el("span.pill.good", `${counted(running.length, "job")} running, none waiting for data`);
  const about = `version ${status.version} · up ${duration(status.time - status.began)} · `;
  return el("div.head", el("h1", "Headrace"), verdict, el("span.faint.last", about, link));
}

const idleCard = () =>
  el("section.card", el("p.faint", "No job is running. A job appears here when a trainer's Loader opens it."));

function openingCard({ name, seconds, stage, done, total }) {
  const count = total ? `, ${whole(done)} of ${whole(total)}` : "";
  const head = [el("h2", name), el("span.pill.faint", "opening"), el("span.faint.last", `for ${duration(seconds)}`)];
  return el(
    "section.card.opening",
    el("div.stack", el("div.head", head), el("p", stage + count), total && bar(done / total)),
  );
}

function jobCard(job, now) {
  const left = job.seconds_left === null ? "" : ` · ${duration(job.seconds_left)} left`;
  const epoch = job.mix === "weighted" ? "" : ` · epoch ${job.epoch}`;
  const progress = el(
    "span.faint.last",
    `step ${position(job)}${epoch} · ${precise(job.steps_per_second)} a second${left}`,
  );
  const grave = ({ kind }) => (["lost", "silent", "blocked"].includes(kind) ? "bad" : "warn");
  return el(
    "section.card.job",
    el(
      "div.stack",
      el("div.head", el("h2", job.name), pill(job.state), progress),
      job.steps && bar(job.step / job.steps),
    ),
    job.findings.length &&
      el(
        "div.stack",
        job.findings.map((finding) => el(`p.note.${grave(finding)}`, finding.text)),
      ),
    jobFigures(job),
    el("div.columns", historyCharts(job, now), ranksTable(job), sourcesTable(job)),
  );
}

function jobFigures(job) {
  const behind = found(job, "behind") && job.ranks.find(({ rank }) => rank === found(job, "behind").rank);
  const connected = `${whole(job.connected_ranks)} of ${counted(job.world_size, "rank")} connected`;
  const worst = `worst rank ${percent(job.worst_wait_share)}`;
  return el(
    "div.figures",
    figure("Waiting for data", percent(job.wait_share), worst, found(job, "starved") ? "warn" : "good"),
    figure("Rank behind", behind ? `rank ${behind.rank}` : "none", connected, behind ? "warn" : "good"),
    figure("Padding", percent(job.padding_share), `useful compute ${percent(job.useful_compute)}`),
    figure("Tokens a second", short(job.tokens_per_second), `${short(job.trained_tokens)} so far`),
    figure("Tokens a step", short(job.step_tokens), `in ${short(job.step_rows)} rows`),
    figure("Learning-rate factor", precise(job.lr_factor), "of the step under way"),
  );
}

function historyCharts(job, now) {
  const [times, rates, means, worsts] = [0, 1, 2, 3].map((column) => job.history.map((point) => point[column]));
  const xs = times.map((time) => time - now);
  const axis = {
    range: [Math.min(-30, xs[0] ?? 0), 0],
    ticksX: (low, high, count) =>
      multiples([10, 30, 60, 120, 300, 600].find((step) => step * count >= -low) ?? 900, low, high),
    formatX: (x) => (x === 0 ? "now" : `${x % 60 ? `${Math.round(-x)} s` : `${-x / 60} min`} ago`),
  };
  const waits = [
    { name: "all ranks", values: means },
    { name: "worst rank", values: worsts },
  ];
  return [
    chart("Throughput", xs, [{ name: "tokens a second", values: rates }], { ...axis, detail: "real tokens a second" }),
    chart("Waiting for data", xs, waits, { ...axis, formatY: shareTick, least: 0.1, detail: "share of the time" }),
  ];
}

function ranksTable(job) {
  const rows = job.ranks.map((rank) => {
    const behind = found(job, "behind") && rank.lag_steps > 0;
    const starved = rank.wait_share >= STARVED_SHARE ? "warn" : "";
    return [
      String(rank.rank),
      [rank.host, " ", rank.state !== "ok" && pill(rank.state)],
      whole(rank.step),
      el(`span.${behind ? "warn" : "faint"}`, rank.lag_steps ? counted(rank.lag_steps, "step") : "–"),
      short(rank.tokens_per_second),
      el(`span.${starved}`, percent(rank.wait_share)),
      bar(rank.wait_share, starved),
    ];
  });
  const detail = job.ranks.length < job.connected_ranks ? "those furthest behind, and those that wait the most" : "";
  return titled("Ranks", detail, table(["rank", "host", ">step", ">behind, at least", ">tokens/s", ">waiting", ""], rows));
}

function sourcesTable(job) {
  const rows = job.sources.map(({ name, asked, served, skipped }) => [
    name,
    percent(asked),
    served === null ? "–" : percent(served),
    bar(served ?? 0, "", asked),
    el("span.faint", skippedText(skipped) || "–"),
  ]);
  const detail = `${job.mix}, in ${job.mix_unit}; the tick is what is asked`;
  return titled("Mixture", detail, table(["source", ">asked", ">served", "", "rows skipped in a pass"], rows));
}

function othersCard(jobs) {
  const rows = jobs.map((job) => [
    job.name,
    position(job),
    whole(job.world_size),
    short(job.tokens_per_second),
    percent(job.wait_share),
    percent(job.padding_share),
    el("span.warn", job.findings[0]?.text),
  ]);
  const headings = ["job", ">step", ">ranks", ">tokens/s", ">waiting", ">padding", ""];
  return jobs.length && el("section.card.others", el("h2", "Also running"), table(headings, rows));
}

function endedCard(ended, { failures, time }) {
  const rows = ended.map((job) => [
    job.name,
    pill(job.state),
    position(job),
    whole(job.world_size),
    short(job.received.tokens),
    percent(job.wait_share),
    percent(job.padding_share),
    duration(job.ended - job.began),
    `${duration(time - job.ended)} ago`,
  ]);
  return el(
    "section.card.ended",
    el("h2", "Recently ended"),
    failures.map((each) =>
      el("p.note.bad", `${each.name} was refused ${duration(time - each.time)} ago: ${each.error}`),
    ),
    rows.length && table(["job", "", ">step", ">ranks", ">tokens", ">waiting", ">padding", ">took", ">ended"], rows),
  );
}

function feedersCard({ feeders, feeder_endings: endings, stages }) {
  const rows = feeders.map((feeder) => [
    el("span.number", feeder.name),
    feeder.node || el("span.faint", "the published address"),
    whole(feeder.reads),
    `${size(feeder.bytes_per_second)}/s`,
    size(feeder.sent_bytes),
  ]);
  const times = Object.entries(stages)
    .filter(([, { calls }]) => calls)
    .map(([stage, { calls, seconds }]) => `${((1000 * seconds) / calls).toFixed(1)} ms ${STAGES[stage]}`);
  const replaced = endings.died + endings.silent;
  return el(
    "section.card.feeders",
    el("div.head", el("h2", "Feeders"), replaced && el("span.pill.warn", `${whole(replaced)} replaced`)),
    table(["feeder", "node", ">open reads", ">sending", ">sent"], rows),
    times.length && el("p.faint", `A frame takes ${times.join(", ")}.`),
  );
}

function cacheCard({ cache, refusals }) {
  const known = (bytes) => (bytes === undefined ? "…" : size(bytes));
  const used = 1 - cache.free_bytes / cache.disk_bytes;
  const refused = Object.entries(refusals).map(([reason, count]) => `${whole(count)} ${reason}`);
  return el(
    "section.card.cache",
    el("div.head", el("h2", "Cache"), el("p.faint", cache.folder)),
    el(
      "div.figures",
      figure("Prepared data and plans", known(cache.bytes), ""),
      figure("Free on its disk", known(cache.free_bytes), `of ${known(cache.disk_bytes)}`, used > 0.9 ? "warn" : ""),
    ),
    cache.disk_bytes &&
      el("div.stack", bar(used, used > 0.9 ? "warn" : "faint"), el("span.key", `The disk is ${percent(used)} full.`)),
    refused.length && el("p.faint", `Calls refused since the start: ${refused.join(", ")}.`),
  );
}

async function keepFresh(status) {
  const address = new URL("status.json", location.origin + location.pathname); // fetch refuses a URL with a password
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
    if (document.hidden) continue;
    let problem = null;
    try {
      const reply = await fetch(address, { signal: AbortSignal.timeout(5 * REFRESH_MS) });
      if (!reply.ok) throw new Error(`status ${reply.status}`);
      status = await reply.json();
    } catch (error) {
      const since = new Date(1000 * status.time).toLocaleTimeString();
      problem = `The server does not answer (${error.message}). This is how things stood at ${since}.`;
    }
    if (problem || getSelection().isCollapsed) render(status, problem); // text that is being copied stays
  }
}

render(embedded, null);
keepFresh(embedded);
