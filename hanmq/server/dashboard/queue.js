// One queue's page.
import { deleteQueue, limit, move, purge, setPaused } from "./actions.js";
import { charts } from "./charts.js";
import { loadMessages, messageList } from "./messages.js";
import { address, asText, button, bytes, card, count, duration, element, tagOf, linkTo, plural, queueLink, quoted, short, span, statusPill, table, terms } from "./view.js";

const BINDINGS_SHOWN = 200;

function toolsFor(queue) {
  const { name, settings: { paused, retain } } = queue;
  return [
    button(paused ? "Resume" : "Pause", () => setPaused(queue, !paused)),
    !retain && button("Limit", () => limit(queue)),
    !retain && button("Move", () => move(name)),
    button("Purge", () => purge(name), "danger"),
    name !== "dead-letter" && button("Delete", () => deleteQueue(queue), "danger"),
  ];
}

function summaryOf(queue) {
  const { settings, totals } = queue, grave = settings.dead_letter;
  const counts = settings.retain ? [["Kept", count(queue.ready)]] : [["Ready", count(queue.ready)], ["Unacked", count(queue.unacked)]];
  return [
    element("p", { id: "why" }, statusPill(queue), " ", queue.why),
    queue.last_error && element("details", {}, element("summary", {}, `Last error: ${queue.last_error.trimEnd().split("\n").at(-1)}`), element("pre", {}, queue.last_error)),
    queue.behind >= 1 && element("p", { className: "warn" }, `It has been behind its source for ${duration(queue.behind)}.`),
    totals.dead_lettered > 0 && grave && element("p", {}, linkTo("#dead-letters", `${plural(totals.dead_lettered, "dead letter")} since the start`)),
    terms("facts large", [...counts, ["Delayed", count(queue.delayed)], ["In/s", short(queue.rates.in)], ["Out/s", short(queue.rates.out)],
      ["Size", bytes(queue.size)], ["Oldest", duration(queue.oldest_age) || "–"]]),
  ];
}

function consumersOf({ consumers, subscribers }) {
  const held = ({ ids, unacked }) => ids.join(", ") + (unacked > ids.length ? ", …" : "");
  return card(["Subscribers", " ", element("small", {}, count(subscribers))], [],
    table({ id: "consumers", rows: consumers.map((one, index) => ({ ...one, index })), keyOf: ({ index }) => index, empty: "Nobody has subscribed." }, [
      ["Name", "text", (one) => [one.name || "–", !one.ack && span("tag", "listener")]],
      ["Address", "nowrap", (one) => one.address],
      ["Protocol", "", (one) => one.protocol],
      ["Unacked", "number", (one) => count(one.unacked)],
      ["At its oldest for", "number", (one) => (one.held_for ? duration(one.held_for) : "")],
      ["Ids held", "text", held],
    ]));
}

function groupsOf({ name, blocked_groups: groups }) {
  return groups.length > 0 && card("Oldest blocked groups", [], table({ id: "groups", rows: groups, keyOf: ({ group }) => group }, [
    ["Group", "text", ({ group }) => group],
    ["Waiting behind", "number", ({ blocked }) => count(blocked)],
    ["Its first message", "", ({ head, held }) => [linkTo(address("queue", { name, after: `${head - 1}` }), `${head}`), held ? " is with a consumer" : " waits"]],
  ]));
}

function bindingInWords(binding) {
  if (typeof binding === "string") return binding;
  return `${binding.headers ? `${binding.match} of ${asText(binding.headers)}` : quoted(binding.key)} from ${binding.exchange}`;
}

function settingsOf({ settings: { bindings, source, ...settings }, amqp }) {
  const none = amqp ? "None. AMQP clients reach it by its name." : "None.", more = bindings.length - BINDINGS_SHOWN;
  const given = Object.entries({ ...settings, ...amqp, ...amqp?.arguments }).filter(([name, value]) => value !== null && name !== "arguments");
  return [
    card(source ? "Source" : "Bindings", [], element("p", { id: "bindings", className: "chips" },
      source ? queueLink(source) : bindings.length ? bindings.slice(0, BINDINGS_SHOWN).map((one) => span("chip code", bindingInWords(one))) : span("quiet", none),
      more > 0 && span("quiet", `and ${count(more)} more`))),
    card("Settings", [], terms("facts", given.map(([name, value]) => [name, value >= 1e9 && /attempts|timeout/.test(name) ? "none" : asText(value)]))),
  ];
}

export async function queueScreen(client, { name = "", after }) {
  const queue = await client.command("inspect", { queue: name }), stream = Boolean(queue.settings.retain);
  const [points, page] = await Promise.all([client.command("chart", { queue: name }), loadMessages(client, name, after)]);
  const tags = [tagOf(queue), queue.amqp && "AMQP"].filter(Boolean).map((tag) => span("tag", tag));
  return [
    card(["", name, ...tags], toolsFor(queue), ...summaryOf(queue), charts(points)),
    consumersOf(queue),
    groupsOf(queue),
    card("Messages", [], ...messageList(page, (after) => address("queue", { name, after }), stream)),
    ...settingsOf(queue),
  ];
}
