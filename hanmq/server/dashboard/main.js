// The dashboard: it asks the broker for what the open section shows, once a second.
import { drawChart, History, sparkline } from "./charts.js";
import { Digits, HanMQ, parseJSON } from "./hanmq.js";
import { byId, bytes, count, duration, element, excerpt, fillTerms, short, Table } from "./view.js";

const ROWS = 100;
const overall = new History();
let histories = new Map();
let client, selected, refreshTimer, refreshCount = 0;

const button = (text, className, onclick) => element("button", { type: "button", className, onclick }, text);
const asWritten = (text) => new Digits(text);
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const shownOf = (shown, all, which) => (shown < all ? `the ${count(shown)} ${which} of ${count(all)}` : count(all));

function notify(text, style = "") {
  Object.assign(byId("notice"), { textContent: text, className: style, hidden: !text });
}

async function act(action) {
  try {
    await action();
  } catch (error) {
    notify(error.message, "bad");
  }
  refresh();
}

// Queues.

/** The likeliest reason why a queue is not draining. */
function diagnose(queue) {
  const history = histories.get(queue.name), waiting = queue.ready + queue.delayed;
  const say = (className, text) => element("span", { className }, text);
  if (queue.name === "dead-letter") return queue.ready ? say("warn", "Replay or purge these") : "";
  if (queue.settings.paused) return say("warn", "Paused");
  if (queue.settings.retain) return say("quiet", "A stream: these are kept, not waiting");
  if (queue.last_error && history.recent("failed")) return say("bad", `Failing: ${excerpt(queue.last_error)}`);
  if (waiting + queue.unacked >= (queue.settings.max_messages ?? Infinity)) return say("bad", "Full");
  if (queue.ready && !queue.subscribers) return say("warn", "No subscriber");
  if (queue.unacked && !history.recent("out") && queue.oldest_age > 10) return say("warn", "Held, but not acked");
  if (queue.ready > history.recent("out") && history.recent("in") > 1.1 * history.recent("out")) {
    return say("warn", queue.preparing && !queue.unacked ? "The hook cannot keep up" : "Subscribers cannot keep up");
  }
  return queue.delayed ? say("quiet", `${count(queue.delayed)} delayed`) : "";
}

function select(name) {
  selected = name;
  byId("chart-title").scrollIntoView({ block: "nearest" });
  refresh();
}

const queueTable = new Table(byId("queue-table"), (queue) => queue.name, "No queue matches.", [
  { title: "Queue", style: "text", make: (queue) => [button(queue.name, "link", () => select(queue.name))] },
  { title: "Priority", style: "wide", value: ({ settings: { transfer_size: size } }) => [element("meter", { max: 10, value: size, ariaHidden: "true" }), `${size}`] },
  { title: "Ready", style: "number", value: (queue) => count(queue.ready) },
  { title: "Trend", style: "wide", value: (queue) => sparkline(histories.get(queue.name)) },
  { title: "Unacked", style: "number wide", value: (queue) => count(queue.unacked) },
  { title: "In/s", style: "number wide", value: (queue) => short(histories.get(queue.name).latest("in")) },
  { title: "Out/s", style: "number wide", value: (queue) => short(histories.get(queue.name).latest("out")) },
  { title: "Subscribers", style: "number wide", value: (queue) => count(queue.subscribers) },
  { title: "Oldest", style: "number wide", value: (queue) => duration(queue.oldest_age) },
  { title: "Status", style: "text", value: diagnose },
]);

async function loadQueues(overview) {
  const search = byId("search").value.trim();
  const queues = await client.command("queues", { search, limit: ROWS });
  const candidates = selected && !queues.some(({ name }) => name === selected) ? await client.command("queues", { search: selected, limit: ROWS }) : queues;
  const chosen = candidates.find(({ name }) => name === selected);
  return () => {
    const known = histories;
    histories = new Map();
    for (const queue of chosen ? [chosen, ...queues] : queues) {
      histories.set(queue.name, histories.get(queue.name) ?? known.get(queue.name) ?? new History());
      histories.get(queue.name).add(queue.ready + queue.delayed, queue.unacked, queue.totals);
    }
    // While they all fit, rows keep their place, which is easier to watch and to click.
    if (queues.length < ROWS) queues.sort((a, b) => a.name.localeCompare(b.name));
    queueTable.show(queues, selected);
    byId("queue-count").textContent = search && queues.length < ROWS ? count(queues.length) : shownOf(queues.length, overview.queues, "deepest");
    fillTerms(byId("tiles"), [
      ["Messages", short(overview.messages)], ["In/s", short(overall.latest("in"))], ["Out/s", short(overall.latest("out"))],
      ["Connections", count(overview.connections)], ["Memory", bytes(overview.memory)], ["Disk", bytes(overview.disk)],
    ]);
    showCharts(chosen);
  };
}

function showCharts(queue) {
  const history = queue ? histories.get(queue.name) : overall;
  byId("chart-title").textContent = queue?.name ?? "All queues";
  byId("show-all").hidden = byId("details").hidden = !queue;
  drawChart(byId("depth-chart"), history, { ready: "Waiting", unacked: "Unacked" });
  drawChart(byId("rate-chart"), history, { in: "In", out: "Out" });
  if (!queue) return;
  const { subscribers, temporary, last_error, settings, totals } = queue;
  const terms = Object.entries({ subscribers, temporary, last_error, ...settings, ...totals });
  fillTerms(byId("details"), terms.filter(([, value]) => value !== null).map(([name, value]) => [name, excerpt(value)]));
}

// Dead letters.

const deadFilters = () => ({ queue: "dead-letter", from: byId("dead-from").value.trim() || null, reason: byId("dead-reason").value || null });

async function replay(filters) {
  const { replayed, remaining, reasons } = await client.command("replay", filters);
  const left = Object.entries(reasons).map(([why, number]) => ` ${count(number)} left: ${why}.`);
  notify(`Replayed ${plural(replayed, "message")}.${left.join("")}`, remaining ? "warn" : "");
}

async function purge(filters) {
  const limit = await client.command("purge", { ...filters, dry_run: true });
  if (limit && confirm(`Delete ${plural(limit, "dead letter")} for good?`)) {
    notify(`Purged ${plural(await client.command("purge", { ...filters, limit }), "message")}.`);
  }
}

const deadTable = new Table(byId("dead-table"), (message) => message.id.text, "No dead letters.", [
  { title: "From", style: "text", value: (message) => excerpt(message.headers?.["x-queue"] ?? "") },
  { title: "Key", style: "text wide", value: (message) => message.extend },
  { title: "Reason", value: (message) => excerpt(message.headers?.["x-reason"] ?? "") },
  { title: "Attempts", style: "number wide", value: (message) => excerpt(message.headers?.["x-attempts"] ?? "").replace(/^0$/, "") },
  { title: "Error", style: "text", value: (message) => excerpt(message.headers?.["x-error"] ?? "") },
  { title: "Content", style: "text code", value: (message) => (message.encoding ? "base64: " : "") + excerpt(message.content) },
  { title: "Actions", style: "actions", make: ({ id }) => [
    button("Replay", "", () => act(() => replay({ ids: [id] }))),
    button("Purge", "danger", () => act(() => purge({ queue: "dead-letter", ids: [id] }))),
  ] },
]);

async function loadDeadLetters(overview) {
  const messages = await client.command("peek", { ...deadFilters(), limit: ROWS }, { readNumber: asWritten });
  return () => {
    deadTable.show(messages);
    byId("dead-count").textContent = shownOf(messages.length, overview.dead_letters, "oldest that match");
  };
}

// Connections.

const connectionTable = new Table(byId("connection-table"), (c) => c.address, "No connections.", [
  { title: "Name", style: "text", value: (c) => c.name },
  { title: "Address", style: "wide", value: (c) => c.address },
  { title: "User", style: "text wide", value: (c) => c.user ?? "" },
  { title: "Queues", style: "text", value: (c) => excerpt(c.queues.join(", ")) },
  { title: "Unacked", style: "number", value: (c) => count(c.unacked) },
  { title: "Oldest unacked", style: "number wide", value: (c) => duration(c.oldest_unacked_age) },
]);

async function loadConnections(overview) {
  const connections = await client.command("connections", { limit: ROWS });
  return () => {
    connectionTable.show(connections);
    byId("connection-count").textContent = shownOf(connections.length, overview.connections, "busiest");
  };
}

// The page.

const SECTIONS = { queues: loadQueues, "dead-letters": loadDeadLetters, connections: loadConnections, publish: () => null };
const openSection = () => (Object.hasOwn(SECTIONS, location.hash.slice(1)) ? location.hash.slice(1) : "queues");

function showSection() {
  for (const name of Object.keys(SECTIONS)) byId(`view-${name}`).hidden = name !== openSection();
  for (const link of byId("nav").children) link.ariaCurrent = link.hash === `#${openSection()}` ? "page" : null;
  notify("");
}

function setStatus(textContent, live = false) {
  if (byId("status").textContent !== textContent) Object.assign(byId("status"), { textContent, className: live ? "live" : "" });
}

async function refresh() {
  const mine = ++refreshCount;
  clearTimeout(refreshTimer);
  try {
    const overview = await client.command("overview");
    const show = await SECTIONS[openSection()](overview);
    if (mine !== refreshCount) return;
    overall.add(overview.messages - overview.unacked, overview.unacked, overview.totals);
    show?.();
    Object.assign(byId("dead-badge"), { textContent: short(overview.dead_letters), hidden: !overview.dead_letters });
    const epoch = overview.epoch ? `, epoch ${overview.epoch}` : "";
    setStatus(overview.storage_full ? "The disk is full" : `${overview.role}${epoch} · v${overview.version}`, !overview.storage_full);
    byId("login").hidden = true;
    byId("main").hidden = byId("nav").hidden = false;
  } catch (error) {
    if (mine !== refreshCount) return;
    if (["unauthorized", "forbidden"].includes(error.code)) return askForToken(error);
    setStatus(error.message);
  }
  refreshTimer = setTimeout(refresh, 1000);
}

function askForToken(error) {
  byId("login-error").textContent = sessionStorage.token ? error.message : "";
  delete sessionStorage.token;
  client.close();
  setStatus("Not logged in");
  byId("main").hidden = byId("nav").hidden = true;
  byId("login").hidden = false;
  byId("login").elements.token.focus();
}

function connect() {
  client = new HanMQ(location.origin + location.pathname, {
    name: "dashboard",
    token: sessionStorage.token,
    onStatus: (status) => status === "reconnecting" && setStatus("Reconnecting…"),
    onError: () => {}, // the next refresh meets the same error, and shows it
  });
  refresh();
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = event.target.elements.token.value.trim();
  event.target.reset();
  connect();
};

byId("view-publish").onsubmit = (event) => {
  event.preventDefault();
  const { key, exchange, content, json } = event.target.elements;
  act(async () => {
    const value = json.checked ? parseJSON(content.value, asWritten) : content.value;
    const routed = await client.publish(value, key.value.trim(), { exchange: exchange.value.trim() });
    notify(routed ? `Published to ${plural(routed, "queue")}.` : "No queue is bound to that key.", routed ? "" : "warn");
  });
};

byId("theme").onclick = () => {
  const dark = (localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches && "dark")) === "dark";
  document.documentElement.dataset.theme = localStorage.theme = dark ? "light" : "dark";
};
byId("show-all").onclick = () => select(undefined);
byId("replay-all").onclick = () => act(() => replay(deadFilters()));
byId("purge-all").onclick = () => act(() => purge(deadFilters()));
for (const id of ["search", "dead-from", "dead-reason"]) byId(id).oninput = refresh;
addEventListener("hashchange", () => {
  showSection();
  refresh();
});

document.documentElement.dataset.theme = localStorage.theme ?? "";
showSection();
connect();
