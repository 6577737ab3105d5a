// The status page. It asks for status.json every two seconds.

const REFRESH_MS = 2000;
// A tab in the background asks less often, but goes on, as its title tells of trouble.
const HIDDEN_REFRESH_MS = 15000;
// After a restart, trainers take a moment to come back.
const RETURN_MS = 12000;
const SHOWN_ENDED = 8;
const STATE_TONES = { running: "good", finished: "good", stopped: "faint", left: "faint" };
const STAGES = { queue: "in the queue", frame: "to build", send: "to send" };

const pill = (state) => el(`span.pill.${STATE_TONES[state] ?? "bad"}`, state);
const named = ({ user, name }) => (user ? `${user}/${name}` : name);
const keyOf = (job) => `${job.fingerprint} ${job.world_size} ${job.ended ?? ""}`;
const position = (job) => `${whole(job.step)} of ${job.steps === null ? "an endless run" : whole(job.steps)}`;
const found = (job, kind) => job.findings.find((finding) => finding.kind === kind);
const runningIn = (status) => status.jobs.filter((job) => job.state === "running");

// `stale` is {brief, text} while the status is not the present one.
function render(status, stale) {
  const running = runningIn(status);
  const ordered = [...running.filter((job) => job.findings.length), ...running.filter((job) => !job.findings.length)];
  const verdict = verdictOf(status, running);
  document.title = stale ? `Stale: ${stale.brief} · Headrace` : `${verdict.count ? `(${verdict.count}) ` : ""}Headrace`;
  main.classList.toggle("stale", Boolean(stale));
  const parts = [
    header(status, stale ? { tone: "bad", text: `Stale: ${stale.brief}` } : verdict),
    stale && staleNote(status, stale),
    status.findings.length && findingsCard(status),
    ordered.filter((job) => job.history).map((job) => jobCard(job, status.time, stale)),
    othersCard(ordered.filter((job) => !job.history), stale),
    status.opening.map(openingCard),
    !running.length && !status.opening.length && idleCard(status),
    endedCard(status),
    status.cache.folder && el("div.cards.columns", feedersCard(status), cacheCard(status)), // for admins
  ];
  updateChildren(main, present(parts));
}

function verdictOf({ findings, state }, running) {
  const grave = findings.filter(needsALook);
  const jobs = new Set(grave.filter(({ job }) => job).map(({ user, job }) => JSON.stringify([user, job]))).size;
  const server = Number(grave.some(({ job }) => !job));
  const who = present([jobs && counted(jobs, "job"), server && (jobs ? "the server" : "The server")]).join(" and ");
  if (who) return { count: jobs + server, tone: toneOf(grave), text: `${who} need${jobs + server > 1 ? "" : "s"} a look` };
  if (state === "starting") return { tone: "faint", text: "Starting" };
  return { tone: "good", text: running.length ? `${counted(running.length, "job")} running, no findings` : "No findings" };
}

function header(status, { tone, text }) {
  const about = `version ${status.version} · up ${duration(status.time - status.began)} · `;
  return el(
    "header.head",
    el("h1", "Headrace"),
    el(`span.pill.verdict.${tone}`, { role: "status" }, text),
    el("span.last.faint", about, el("a", { href: "metrics" }, "metrics")),
  );
}

function staleNote(status, { text, signIn }) {
  const since = `This is how things stood at ${new Date(1000 * status.time).toLocaleTimeString()}.`;
  const link = signIn && [" ", el("a", { href: ownAddress("") }, "Sign in again")];
  return el("p.note.bad", { role: "alert" }, `${text} ${since}`, link);
}

function findingsCard({ findings, time }) {
  const items = findings.map((own) => {
    const times = own.count > 1 ? `${whole(own.count)} times, last ` : "";
    const key = JSON.stringify([own.user, own.job, own.kind, own.ended === null]);
    const about = el("b.about", own.job ? named({ user: own.user, name: own.job }) : "The server");
    return findingItem(own, key, about, own.ended && el("span.when", `${times}${duration(time - own.ended)} ago`));
  });
  return card("findings", "Findings", "", el("ul", items));
}

function idleCard({ state }) {
  const text = "No job is running. A job appears here when a trainer's Loader opens it.";
  return el("section.idle.card", el("p.faint", state === "starting" ? "The server is starting." : text));
}

function openingCard({ user, name, seconds, stage, done, total }) {
  const count = total ? `, ${whole(done)} of ${whole(total)}` : "";
  const since = el("span.last.faint", `for ${duration(seconds)}`);
  const head = el("div.head", el("h2", named({ user, name })), el("span.pill.faint", "opening"), since);
  return el("section.opening.card", el("div.stack", head, el("p", stage + count), total && bar(done / total)));
}

function jobState(job, stale) {
  if (stale) return el("span.pill.faint", "was running");
  const kinds = job.findings.filter(needsALook).map(({ kind }) => kind.replace("_", " "));
  return kinds.length ? el(`span.pill.${toneOf(job.findings)}`, `needs a look: ${kinds.join(", ")}`) : pill(job.state);
}

function jobCard(job, now, stale) {
  const left = job.seconds_left === null || stale ? "" : ` · ${duration(job.seconds_left)} left`;
  const epoch = job.mix === "weighted" ? "" : ` · epoch ${job.epoch}`;
  const pace = ` · ${precise(Math.round(100 * job.steps_per_second) / 100)} a second`;
  const progress = el("span.last.faint", `step ${position(job)}${epoch}${pace}${left}`);
  const head = el("div.head", el("h2", named(job)), jobState(job, stale), progress);
  return el(
    "section.job.card",
    { key: keyOf(job) },
    el("div.stack", head, job.steps && bar(job.step / job.steps)),
    jobFigures(job),
    el("div.columns", ranksTable(job), sourcesTable(job), historyCharts(job, now)),
    job.changes.length && titled("Changes", "those still to come are faint", changesTable(job.changes, job.step)),
  );
}

function jobFigures(job) {
  const tone = (...kinds) => toneOf(job.findings.filter(({ kind }) => kinds.includes(kind))).replace("good", "");
  const ofRanks = tone("crashed", "lost", "left", "silent", "missing");
  const worst = `worst rank ${percent(job.worst_wait_share)}`;
  return el(
    "div.figures",
    figure("Ranks", `${whole(job.connected_ranks)} of ${whole(job.world_size)}`, "connected", ofRanks),
    figure("Waiting for data", percent(job.wait_share), worst, tone("starved", "blocked")),
    figure("Padding", percent(job.padding_share), `useful compute ${percent(job.useful_compute)}`),
    figure("Tokens a second", short(Math.round(job.tokens_per_second)), `${short(job.trained_tokens)} so far`),
    figure("Tokens a step", short(job.step_tokens), `in ${short(job.step_rows)} rows`),
    figure("Learning-rate factor", precise(job.lr_factor), "of the step under way", tone("zero_rate")),
  );
}

function historyCharts(job, now) {
  const [times, rates, means, worsts] = [0, 1, 2, 3].map((column) => job.history.map((point) => point[column]));
  const xs = times.map((time) => time - now);
  const axis = {
    ...{ xs, range: [Math.min(-30, xs[0] ?? 0), 0], stepsX: [10, 30, 60, 120, 300, 600], spaceX: 62 },
    formatX: (x) => (x ? `${x % 60 ? `${-x} s` : `${-x / 60} min`} ago` : "now"),
    label: (at) => new Date(1000 * times[at]).toLocaleTimeString(),
    first: xs.length - 1,
  };
  const waits = [
    { name: "all ranks", values: means },
    { name: "worst rank", values: worsts },
  ];
  return [
    chart("Throughput", "real tokens a second", { ...axis, series: [{ name: "tokens a second", values: rates }] }),
    chart("Waiting for data", "share of the time", { ...axis, series: waits, formatY: shareTick, formatValue: percent, least: 0.1 }),
  ];
}

function ranksTable(job) {
  const rows = job.ranks.map((rank) => {
    const own = job.findings.find((finding) => finding.rank === rank.rank);
    const state = own ? el(`span.pill.${TONES[own.severity]}`, own.kind) : rank.state !== "ok" && pill(rank.state);
    const ifReporting = (figure) => (rank.state === "ok" ? figure : "–");
    return keyed(rank.rank, [
      [String(rank.rank), " ", state],
      rank.state === "missing" ? "–" : whole(rank.step),
      ifReporting(percent(rank.wait_share)),
      ifReporting(el("span.faint", rank.lag_steps ? counted(rank.lag_steps, "step") : "–")),
      ifReporting(short(Math.round(rank.tokens_per_second))),
      rank.host || "–",
    ]);
  });
  const detail = job.ranks.length < job.connected_ranks ? "those furthest behind, and those that wait the most" : "";
  // A phone shows only the first few.
  const headings = ["rank", ">steps taken", ">waiting", ">behind", ">tokens/s", "host"];
  return titled("Ranks", detail, table(`Ranks of ${named(job)}`, headings, rows));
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
  const headings = ["source", ">asked", ">served", "~served, as a bar", "rows skipped in a pass"];
  const broken = job.received.broken_rows;
  const note = broken && el("p.key", `${counted(broken, "row")} turned out broken when served, and trained nothing.`);
  return titled("Mixture", detail, table(`Mixture of ${named(job)}`, headings, rows), note);
}

function othersCard(jobs, stale) {
  const rows = jobs.map((job) =>
    keyed(keyOf(job), [
      named(job),
      jobState(job, stale),
      position(job),
      whole(job.world_size),
      short(job.tokens_per_second),
      percent(job.wait_share),
      percent(job.padding_share),
    ]),
  );
  const headings = ["job", "state", ">step", ">ranks", ">tokens/s", ">waiting", ">padding"];
  return jobs.length && card("others", "Also running", "", table("Other running jobs", headings, rows));
}

// Those that failed are always in view.
function endedCard({ jobs, time }) {
  const ended = jobs.filter((job) => job.ended);
  const shown = ended.filter((job, number) => number < SHOWN_ENDED || job.findings.length);
  const earlier = ended.filter((job) => !shown.includes(job));
  const row = (job) =>
    keyed(keyOf(job), [
      named(job),
      pill(job.state),
      position(job),
      whole(job.world_size),
      short(job.received.tokens),
      percent(job.wait_share),
      percent(job.padding_share),
      duration(job.ended - job.began),
      `${duration(time - job.ended)} ago`,
    ]);
  const headings = ["job", "state", ">step", ">ranks", ">tokens", ">waiting", ">padding", ">took", ">ended"];
  const more = el("details", el("summary", `${whole(earlier.length)} more`), table("Earlier", headings, earlier.map(row)));
  const latest = table("Jobs that ended", headings, shown.map(row));
  return ended.length && card("ended", "Ended", "in the last 15 minutes", latest, earlier.length && more);
}

function feedersCard({ feeders, feeder_endings: endings, stages, wanted_feeders: wanted, most_feeders: most }) {
  const rows = feeders.map((feeder) => [
    feeder.name,
    whole(feeder.reads),
    `${size(feeder.bytes_per_second)}/s`,
    size(feeder.sent_bytes),
    feeder.node || el("span.faint", "the published address"),
  ]);
  const times = Object.entries(stages)
    .filter(([, { calls }]) => calls)
    .map(([stage, { calls, seconds }]) => `${((1000 * seconds) / calls).toFixed(1)} ms ${STAGES[stage]}`);
  const replaced = endings.died + endings.silent;
  const about = present([most && `${whole(wanted)} wanted, of at most ${whole(most)}`, replaced && `${whole(replaced)} replaced`]);
  return card(
    "feeders",
    "Feeders",
    about.join(" · "),
    table("Feeders", ["feeder", ">open reads", ">sending", ">sent", "node"], rows),
    times.length && el("p.faint", `A frame takes ${times.join(", ")}.`),
  );
}

function cacheCard({ cache, local_cache: local, refusals, findings }) {
  const known = (bytes) => (bytes === undefined ? "…" : size(bytes));
  const tone = (own) => (findings.some(({ kind }) => kind === own) ? "warn" : "");
  const used = 1 - cache.free_bytes / cache.disk_bytes;
  const read = local.hit_bytes + local.miss_bytes;
  const refused = Object.entries(refusals).map(([reason, count]) => `${whole(count)} ${reason}`);
  return card(
    "cache",
    "Cache",
    cache.folder,
    el(
      "div.figures",
      figure("Prepared data and plans", known(cache.bytes), ""),
      cache.disk_bytes && figure("Free on its disk", size(cache.free_bytes), `of ${size(cache.disk_bytes)}`, tone("cache_disk")),
      local.limit_bytes && figure("Fullest local cache", size(local.bytes), `of ${size(local.limit_bytes)}`, tone("local_cache")),
      read && figure("Found locally", percent(local.hit_bytes / read), "of the bytes read lately"),
    ),
    cache.disk_bytes &&
      el("div.stack", bar(used, tone("cache_disk") || "faint"), el("span.key", `The disk is ${percent(used)} full.`)),
    refused.length && el("p.faint", `Calls refused since the start: ${refused.join(", ")}.`),
  );
}

const ownAddress = (file) => new URL(file, location.origin + location.pathname).href; // without any password

// The server's status, or why there is none.
async function ask() {
  try {
    const options = { headers: { "X-Requested-With": "fetch" }, signal: AbortSignal.timeout(3 * REFRESH_MS) };
    const reply = await fetch(ownAddress("status.json"), options);
    if (reply.ok) return { status: await reply.json() };
    if (reply.status === 401) return { brief: "sign in again", text: "The server no longer takes your password.", signIn: true };
    return { brief: "the server fails", text: `The server answers with status ${reply.status}.` };
  } catch {
    const remedy = "If it has stopped, start it again: trainers wait for it, by default for ten minutes.";
    return { brief: "no answer", text: `The server does not answer. ${remedy}` };
  }
}

const STOPPING = { brief: "the server is stopping", text: "The server is shutting down. Trainers go on when it is back." };
const RETURNING = { brief: "the server is starting", text: "The server is starting again, and waits for its trainers." };

async function keepFresh(shown) {
  let [stale, notReadyAt] = [shown.state === "stopping" && STOPPING, 0];
  for (;;) {
    render(shown, stale);
    await new Promise((resolve) => {
      setTimeout(resolve, document.hidden ? HIDDEN_REFRESH_MS : REFRESH_MS);
      document.onvisibilitychange = resolve;
    });
    const { status, ...problem } = await ask();
    if (status?.state !== "ready") notReadyAt = Date.now();
    const isEmptyAfterRestart = status && status.began !== shown.began && !status.jobs.length && !status.failures.length;
    if (!status) stale = problem;
    else if (isEmptyAfterRestart && runningIn(shown).length && Date.now() - notReadyAt < RETURN_MS) stale = RETURNING;
    else [shown, stale] = [status, status.state === "stopping" && STOPPING];
  }
}

keepFresh(embedded);
