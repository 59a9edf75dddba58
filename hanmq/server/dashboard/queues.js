// The list of queues. Its order is asked for once and kept, so that a row stays where it is while its figures change.
import { makeQueue } from "./actions.js";
import { charts } from "./charts.js";
import { link } from "./link.js";
import { address, button, bytes, card, count, depthOf, duration, element, tagOf, linkTo, queueLink, short, span, statusPill, table, terms, textInput } from "./view.js";

const QUEUES_IN_PAGE = 50, SORT_AGAIN_MS = 10_000;
let order = {};

async function loadQueuePage(client, search, sort, page) {
  const key = JSON.stringify([search, sort, page, link.changes]);
  // Names and statuses seldom change, so those orders are renewed, but never under a pointer or the focus.
  const due = ["name", "status"].includes(sort) && (Date.now() - order.at > SORT_AGAIN_MS || order.names?.length < QUEUES_IN_PAGE);
  const kept = order.key === key && !(due && !document.querySelector("#queue-table:is(:hover, :focus-within)"));
  const found = await client.command("browse", { search, sort, offset: page * QUEUES_IN_PAGE, limit: QUEUES_IN_PAGE, names: kept ? order.names : null });
  if (!kept) order = { key, at: Date.now(), names: found.queues.map(({ name }) => name) };
  return found;
}

function whyInBrief({ status, why, last_error: error }) {
  return span("why quiet", status !== "ok" && error ? `${why} Last error: ${error.trimEnd().split("\n").at(-1)}` : why);
}

export async function queuesScreen(client, { search = "", sort = "status", page: written }, overview) {
  const page = Math.max(0, parseInt(written) || 0), at = (changes) => address("queues", { search, sort, page, ...changes });
  const [found, points] = await Promise.all([loadQueuePage(client, search.trim(), sort, page), client.command("chart")]);
  const sorting = (title, by) => element("a", { href: at({ sort: by, page: 0 }), ariaCurrent: `${sort === by}`, onclick: () => sortAgain() }, title);
  const oninput = ({ target }) => {
    history.replaceState(null, "", at({ search: target.value, page: 0 }));
    link.refresh();
  };
  const first = page * QUEUES_IN_PAGE, last = Math.min(found.count, first + QUEUES_IN_PAGE);
  return [
    terms("tiles", [
      ["Waiting", short(points.at(-1)?.[1] ?? 0)], ["In/s", short(overview.rates.in)], ["Out/s", short(overview.rates.out)],
      ["Connections", count(overview.connections)], ["Memory", bytes(overview.memory)], ["Disk", bytes(overview.disk)],
    ]),
    card("All queues", [], charts(points)),
    card(["Queues", " ", element("small", {}, count(found.count))], [
      textInput("search", { type: "search", placeholder: "Find a queue", ariaLabel: "Find a queue", defaultValue: search, oninput }),
      button("Make a queue", () => makeQueue()),
    ],
    table({ id: "queue-table", rows: found.queues, keyOf: ({ name }) => name, empty: "No queue matches.", stacked: false }, [
      [sorting("Queue", "name"), "name", (queue) => [queueLink(queue.name), tagOf(queue) && span("tag", tagOf(queue))]],
      [sorting("Status", "status"), "state", (queue) => [statusPill(queue), whyInBrief(queue)]],
      [sorting("Messages", "messages"), "number", (queue) => count(depthOf(queue))],
      [sorting("Unacked", "unacked"), "number wide", (queue) => count(queue.unacked)],
      ["In/s", "number wide narrow", (queue) => short(queue.rates.in)],
      ["Out/s", "number wide narrow", (queue) => short(queue.rates.out)],
      [sorting("Subscribers", "subscribers"), "number wide", (queue) => count(queue.subscribers)],
      ["Oldest", "number wide narrow", (queue) => duration(queue.oldest_age)],
    ]),
    (page > 0 || last < found.count) && element("div", { className: "pages" },
      span("quiet", `${count(Math.min(first + 1, last))} to ${count(last)} of ${count(found.count)}`),
      page > 0 && linkTo(at({ page: page - 1 }), "Previous", "button"),
      last < found.count && linkTo(at({ page: page + 1 }), "Next", "button"))),
  ];
}

function sortAgain() {
  order = {};
  link.refresh();
}
