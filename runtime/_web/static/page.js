// Asks for the status every two seconds while the page is in view, draws it, and sends commands.

import { chart } from "./chart.js";
import { brief, bytes, clock, count, duration, h, patch, prose } from "./text.js";

const POLL_MS = 2000, TIMEOUT_MS = 10000, MOST_SAMPLES = 1800;
const SMOOTHING = 5; // samples in a rate, so that a sink that commits every 10 s draws no comb
const PHASES = ["failed", "retrying", "loading", "catching_up", "pending", "streaming"];
const CHARTS = [
  { title: "Lag", lines: [["lag"]], format: duration, floor: 1 },
  { title: "Throughput", lines: [["changes", "changes/s"], ["rows", "rows/s"]], format: brief, floor: 10 },
  { title: "Log kept at the source", lines: [["retained"]], format: bytes, floor: 1e6 },
];
const SYSTEMS = [
  "CockroachDB", "Delta", "Iceberg", "Kafka", "MariaDB", "MySQL", "OpenSearch", "Oracle", "Postgres", "PostgreSQL",
  "Python", "SQL Server", "TiDB",
];
const CHOSEN = new URLSearchParams(location.search).get("pipeline") ?? "";
const $ = (selector) => document.querySelector(selector);

let status, samples = [], pointer = null, timer, polls = 0;
let isOffline = false, pending = null, refusal = null;

// Talking to the run

async function ask(path, options = {}) {
  const token = sessionStorage.getItem("token"); // no cookie, which a browser would also send for other sites
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  return fetch(path, { headers, ...options });
}

async function poll() {
  clearTimeout(timer);
  const turn = ++polls, since = samples.at(-1)?.time ?? 0;
  try {
    const query = new URLSearchParams({ pipeline: CHOSEN || (status?.name ?? ""), find: $("#find").value, since });
    const response = await ask(`api/status?${query}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const answer = response.ok ? await response.json() : await response.text();
    if (turn !== polls) return;
    if (response.status === 401) return askForToken();
    isOffline = !response.ok;
    if (response.status === 403) refusal = { title: "Refused", text: answer };
    if (response.ok) {
      // A run that began after the last sample leaves a gap in the lines.
      const gap = since && answer.samples[0]?.time - since > 10 ? [{ time: since + 1, isGap: true }] : [];
      samples = [...samples, ...gap, ...answer.samples].slice(-MOST_SAMPLES);
      status = answer;
      $("#login").hidden = true;
    }
  } catch {
    if (turn !== polls) return;
    isOffline = true;
  }
  if (!document.hidden) timer = setTimeout(poll, POLL_MS);
  draw();
}

function askForToken() {
  $("#refused").hidden = !sessionStorage.getItem("token");
  sessionStorage.removeItem("token");
  [status, isOffline] = [null, false];
  draw();
  $("#login").hidden = false;
  $("#token").focus();
}

async function command(name, tables) {
  const mine = (pending = { name });
  refusal = null;
  draw();
  try {
    const response = await ask(`api/command?${new URLSearchParams({ pipeline: status.name })}`, { method: "POST", body: JSON.stringify({ name, tables }) });
    if (!response.ok) refusal = { title: `Could not ${name}`, text: await response.text() };
  } catch {
    refusal = { title: `No answer to ${name}`, text: "It may still have taken effect." };
  }
  await poll();
  if (pending === mine) pending = null;
  draw();
}

function confirmSnapshot(table) {
  const dialog = $("#confirm");
  $("#question").textContent = `Read ${table ?? "every table"} again?`;
  dialog.returnValue = "";
  dialog.onclose = () => dialog.returnValue && command("snapshot", [table ?? "*"]);
  dialog.showModal();
}

// Drawing

function draw() {
  const worst = status && [status, ...status.pipelines].find(({ state, trouble }) => trouble || state === "failed");
  const { name, state, trouble } = worst ?? status ?? {};
  document.title = status ? `${name}: ${isOffline ? "offline" : (trouble ?? state)} · Wakeline` : "Wakeline";
  document.body.classList.toggle("stale", isOffline);
  document.body.classList.toggle("still", Boolean(status && !isMoving()));
  $("main").hidden = !status;
  patch($("#state"), isOffline ? pill("offline") : status && health(status));
  patch($("#pipelines"), status?.pipelines.length > 1 && status.pipelines.map(pipelineLink));
  patch($("#actions"), status && actions());
  patch($("#notices"), notices());
  if (!status) return;
  patch($("#name"), status.name);
  const smooth = smoothed();
  patch($("#flow"), flow(smooth.at(-1) ?? {}));
  drawCharts(smooth);
  patch($("#phases"), phasesOf(status).map(([phase, text]) => pill(phase, text)));
  patch($("#tables"), status.tables.map(row));
  patch($("#more"), more());
  patch($("#events"), status.events.map(({ time, kind, text }) => h(`li.${kind}`, h("time", clock(time)), h("span", prose(text)))));
}

const words = (name) => name.replace("_", " ");
const pill = (tone, text = words(tone)) => h(`span.pill.${tone}`, text);
const several = (number, word) => `${count(number)} ${word}${number === 1 ? "" : "s"}`;
const ago = (time) => `${duration(Math.max(Math.round(status.now - time), 0))} ago`;
const phasesOf = ({ phases }) => PHASES.filter((name) => phases[name]).map((name) => [name, `${count(phases[name])} ${words(name)}`]);
const system = ({ scheme }) => SYSTEMS.find((name) => name.replace(" ", "").toLowerCase() === scheme) ?? scheme;
const isMoving = () => status.state === "running" && !status.retrying && !status.source_error && !status.sink_error;
const canSnapshot = () => status.can_scan && status.state === "running";
const left = (seconds) => seconds != null && `${duration(Math.ceil(seconds))} left`;

// Nothing is green while something is wrong.
function health({ state, trouble, is_trouble_passing: isPassing }) {
  return [(!trouble || state !== "running") && pill(state), trouble && pill(isPassing ? "warning" : "failed", trouble)];
}

function pipelineLink(pipeline) {
  const { name, lag_seconds: lag, log_retained_bytes: kept, percent_loaded: loaded, dead_letters: letters } = pipeline;
  const facts = [
    loaded != null && `${loaded}% loaded`,
    ...phasesOf(pipeline).map(([, text]) => text),
    letters && several(letters, "dead letter"),
    lag != null && `lag ${duration(lag)}`,
    kept != null && `log kept ${bytes(kept)}`,
  ];
  const attributes = { href: `?${new URLSearchParams({ pipeline: name })}`, "aria-current": name === status.name && "page" };
  return h("a", attributes, h("b", name), h("span", health(pipeline)), h("small", facts.filter(Boolean).join(" · ")));
}

// A pause can always be asked for: another command may wait long for a server that is down.
function button(kind, label, name, table, isAllowed = true) {
  const isBusy = pending && (name !== "pause" || pending.name === "pause");
  const attributes = { "data-command": name, "data-table": table, "aria-label": table && `${label} ${table}` };
  return h(`button.${kind}`, { ...attributes, disabled: Boolean(!isAllowed || isOffline || isBusy) }, label);
}

function actions() {
  const [name, label, busy] = status.state === "paused" ? ["resume", "Resume", "Resuming…"] : ["pause", "Pause", "Pausing…"];
  return [
    status.can_scan && button("", "Snapshot all", "snapshot", null, canSnapshot()),
    button("primary", pending?.name === name ? busy : label, name, null, !["stopped", "failed"].includes(status.state)),
  ];
}

function notices() {
  const notice = (kind, title, text, action) => h(`div.notice.${kind}`, h("p", h("b", title), h("span", prose(text))), action);
  const dismiss = h("button", { "data-command": "dismiss" }, "Dismiss");
  const all = [refusal && notice("error", refusal.title, refusal.text, dismiss)];
  if (isOffline) {
    const text = "It has ended, or cannot be reached. `wakeline status SPEC` says which.";
    return [...all, notice("error", `The run does not answer${status ? `. This is how it was at ${clock(status.now)}` : ""}`, text)];
  }
  if (!status) return all;
  const { error, retrying, state, verify, troubled, troubled_count: total } = status;
  const down = ["source", "sink"].filter((end) => status[`${end}_error`]);
  const attempt = retrying && `Trying again by itself, attempt ${retrying.attempt}. Nothing is lost`;
  const failed = ({ name, failed_attempts: times }) => `${name} has failed${times > 1 ? ` again, ${count(times)} times in a row` : ""}`;
  return [
    ...all,
    error && notice("error", "The pipeline has failed", error),
    ...down.map((end) => notice("error", [`The ${end} is down`, attempt].filter(Boolean).join(". "), status[`${end}_error`])),
    retrying && !down.length && notice("warning", attempt, retrying.error),
    ...status.waiting.map(({ what, since, hint }) => notice(hint ? "warning" : "loading", `Waiting since ${clock(since)}`, `It waits for ${what}. ${hint}`)),
    verify && !verify.equal && notice("error", "The sink differs from the source", verify.text),
    status.building.length > 0 && notice("loading", "The sink is building indexes and constraints", status.building.join(", ")),
    state === "paused" && notice("warning", "Paused", "The source keeps its log until you resume. Mind its disk, and how long it keeps a log."),
    ...troubled.map(({ name, error, waiting_for, waiting_for_spark, dead_letters, failed_attempts }) =>
      error
        ? notice("error", failed({ name, failed_attempts }), error, button("", "Retry", "resume", name, state === "running"))
        : waiting_for.length
          ? notice("warning", `${name} waits for open transactions`, `End them on the source: ${waiting_for.join(", ")}`)
          : waiting_for_spark
            ? notice("warning", `${name} waits for Spark`, waiting_for_spark)
            : notice("warning", `${name} has dead letters: ${count(dead_letters)}`, "The sink refused these rows. `wakeline dead-letters SPEC` shows which, and why."),
    ),
    total > troubled.length && h("p.rest", `${count(total - troubled.length)} more tables have failed, wait or have dead letters.`),
  ];
}

function flow({ rows = 0, changes = 0 }) {
  const { source, sink, checkpoint, verify, rows_loaded: loaded, dead_letters: letters } = status;
  const facts = (pairs) => h("dl", Object.entries(pairs).flatMap(([term, text]) => [h("dt", term), h("dd", { title: text }, text ?? "–")]));
  const node = (role, title, place, pairs, isDown) =>
    h(`div.node.${isDown ? "failed" : ""}`, h("h3", role), h("b", title, isDown && pill("failed", "down")), h("p", { title: place }, place), facts(pairs));
  const isFlowing = !isOffline && isMoving() && rows + changes > 0;
  const wire = h(`div.wire.${isFlowing ? "flowing" : ""}`, { "aria-hidden": true }, h("i"));
  return [
    node("Source", system(source), source.place, {
      "Read up to": status.resolved,
      "Log kept": status.log_retained_bytes == null ? null : bytes(status.log_retained_bytes),
    }, status.source_error),
    wire,
    node("Pipeline", headline(), work(), {
      Lag: status.lag_seconds == null ? null : duration(status.lag_seconds),
      Checkpoint: checkpoint && `#${checkpoint.id} · ${ago(checkpoint.time)}`,
      Spool: bytes(status.spool_bytes),
    }),
    wire.cloneNode(true),
    node("Sink", system(sink), sink.place, {
      "Applied up to": status.applied,
      Written: `${brief(loaded)} rows, ${brief(status.changes_applied)} changes`,
      "Dead letters": count(letters),
      "Last verify": verify ? `${verify.equal ? "equal" : "differs"} · ${ago(verify.time)}` : "never",
    }, status.sink_error),
  ];
}

function headline() {
  const { state, trouble, phases } = status;
  if (trouble || state !== "running") return state === "paused" ? state : (trouble ?? state);
  if (phases.loading || phases.pending) return "loading";
  return phases.catching_up ? "catching up" : phases.streaming ? "streaming" : "idle";
}

function work() {
  const { percent_loaded: share, phases } = status;
  if (share != null) return [`${share}% loaded`, left(status.seconds_left)].filter(Boolean).join(", ");
  if (phases.loading || phases.pending) return `${brief(status.rows_loaded)} rows loaded, total not known`;
  return `${several(Object.keys(status.writers).length, "writer")}, ${several(status.restarts, "restart")}`;
}

function smoothed() {
  return samples.map((sample, at) => {
    const recent = samples.slice(Math.max(at + 1 - SMOOTHING, 0), at + 1);
    const mean = (field) => recent.reduce((sum, each) => sum + (each[field] ?? 0), 0) / recent.length;
    return sample.isGap ? sample : { ...sample, rows: mean("rows"), changes: mean("changes") };
  });
}

function drawCharts(smooth = smoothed()) {
  const to = smooth.at(-1)?.time ?? status.now;
  const from = Math.max(to - $("#range :checked").value, Math.min(smooth[0]?.time ?? to, to - 30));
  const inView = smooth.filter((sample) => sample.time >= from);
  const time = pointer == null ? null : from + pointer * (to - from);
  patch($("#charts"), CHARTS.map((kind) => chart(kind, inView, from, to, time)));
}

// A bar without a value says that the total is not known.
function progress(table) {
  const { name, phase, rows_read: read, rows_left: missing, snapshot_counts: counts } = table;
  const isKnown = missing != null && read + missing > 0;
  const splits = phase === "loading" && isKnown && `${count(table.splits_done)} of ${count(table.splits_total)} splits`;
  const detail = phase === "streaming" && counts?.written < read ? `${brief(counts.written)} rewritten` : splits;
  const value = isKnown ? Math.min(read / (read + missing), 0.99) : phase === "pending" ? 0 : null;
  return [
    h("p", h("span", isKnown ? `${brief(read)} of ${brief(read + missing)}` : `${count(read)} so far`), h("small", left(table.seconds_left) || detail)),
    h("progress", { value, "aria-label": `${phase === "streaming" ? "Snapshot" : "Load"} of ${name}` }),
  ];
}

function remarks({ name, error, differs, snapshot, snapshot_counts: last, schema_change: change, dead_letters: letters }) {
  return [
    error && !status.troubled.some((other) => other.name === name) && h("small.bad", prose(error)),
    differs && h("small.bad", "It differed at the last verify."),
    letters > 0 && h("small.warning", several(letters, "dead letter")),
    change && h("small", prose(change)),
    last && !snapshot && h("small", `The last snapshot read ${several(last.read, "row")}, rewrote ${count(last.written)} and deleted ${count(last.deleted)}.`),
  ];
}

function row(table) {
  const { name, phase, snapshot } = table;
  return h(
    "tr",
    h("th", { scope: "row" }, name, remarks(table)),
    h("td.phase", pill(table.is_retrying ? "retrying" : phase), snapshot && (snapshot === "running" ? pill("snapshot") : pill("paused", "snapshot paused"))),
    table.is_being_read ? h("td.rows", progress(table)) : h("td.rows.plain", count(table.rows_loaded)),
    h("td.number", count(table.changes_applied)),
    h("td.action", table.error
      ? button("quiet", "Retry", "resume", name, status.state === "running")
      : phase === "streaming" && status.can_scan && button("quiet", "Snapshot", "snapshot", name, canSnapshot())),
  );
}

function more() {
  const { tables, tables_found: found } = status;
  if (!found) return $("#find").value ? "No table has that in its name." : "No tables yet.";
  return found > tables.length && `The ${tables.length} most urgent of ${count(found)}. Search to see the others.`;
}

// Listening to the user

document.addEventListener("click", ({ target }) => {
  const { command: name, table } = target.closest("button")?.dataset ?? {};
  if (name === "dismiss") {
    refusal = null;
    draw();
  } else if (name === "snapshot") confirmSnapshot(table);
  else if (name) command(name, table ? [table] : []);
});
$("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("#token").value.trim());
  $("#token").value = "";
  poll();
});
for (const kind of ["pointermove", "pointerleave"]) {
  $("#charts").addEventListener(kind, ({ target, clientX }) => {
    const box = target.closest("svg")?.getBoundingClientRect();
    pointer = box ? (clientX - box.left) / box.width : null;
    drawCharts();
  });
}
$("#range").addEventListener("change", () => drawCharts());
$("#find").addEventListener("input", poll);
document.addEventListener("visibilitychange", () => document.hidden || poll());
poll();
