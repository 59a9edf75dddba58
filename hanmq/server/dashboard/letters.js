// Dead letters by cause, and the letters of one cause.
import { purge, replay } from "./actions.js";
import { loadMessages, messageList } from "./messages.js";
import { address, button, card, count, element, linkTo, queueLink, quoted, span, table } from "./view.js";

const CAUSES_IN_PAGE = 50;

function causeInWords({ from, reason, error }) {
  return ` (${[from && `from ${quoted(from)}`, `reason ${reason}`, error && `error ${quoted(error)}`].filter(Boolean).join(", ")})`;
}

const actionsOn = (row) => [
  button("Replay", () => replay(row.queue, { cause: row.cause }, causeInWords(row))),
  button("Purge", () => purge(row.queue, { cause: row.cause }, causeInWords(row)), "danger"),
];

async function oneCause(client, { queue, cause, after }, causes) {
  const row = causes.find((one) => one.queue === queue && one.cause === cause), back = linkTo("#dead-letters", "All causes", "button");
  if (!row) return [card("Dead letters", [back], element("p", { className: "empty quiet" }, "None with this cause is left."))];
  const page = await loadMessages(client, queue, after, { cause });
  return [card(["Dead letters", " ", element("small", {}, count(row.count) + causeInWords(row))], [back, ...actionsOn(row)],
    ...messageList(page, (after) => address("dead-letters", { queue, cause, after })))];
}

function lettersIn(queue, rows, page, counting) {
  const total = rows.reduce((sum, row) => sum + row.count, 0), first = rows.length > CAUSES_IN_PAGE ? page * CAUSES_IN_PAGE : 0;
  const title = [queue === "dead-letter" ? "Dead letters" : `Dead letters in ${queue}`, " ", element("small", {}, count(total) + (counting ? " so far; still counting" : ""))];
  const tools = total ? [button("Replay all", () => replay(queue)), button("Purge all", () => purge(queue), "danger")] : [];
  return card(title, tools,
    table({ rows: rows.slice(first, first + CAUSES_IN_PAGE), keyOf: ({ cause }) => cause, empty: counting ? "Counting…" : "No dead letters." }, [
      ["From", "text", ({ from }) => (from ? queueLink(from) : span("quiet", "no queue"))],
      ["Reason", "", ({ reason }) => reason],
      ["Error", "text", ({ error }) => (error === "…" ? span("quiet", "other errors") : error)],
      ["Count", "number", (row) => count(row.count)],
      ["", "actions", (row) => [linkTo(address("dead-letters", { queue, cause: row.cause }), "Show", "button"), ...actionsOn(row)]],
    ]),
    rows.length > CAUSES_IN_PAGE && element("div", { className: "pages" },
      first > 0 && linkTo(address("dead-letters", { page: page - 1 }), "Previous", "button"),
      first + CAUSES_IN_PAGE < rows.length && linkTo(address("dead-letters", { page: page + 1 }), "Next", "button")));
}

export async function lettersScreen(client, parameters) {
  const { causes, counting } = await client.command("causes"), page = Math.max(0, parseInt(parameters.page) || 0);
  if (parameters.cause && !(counting && !causes.some(({ cause }) => cause === parameters.cause))) return oneCause(client, parameters, causes);
  const holders = new Set(["dead-letter", ...causes.map(({ queue }) => queue)]);
  return [...holders].map((queue) => lettersIn(queue, causes.filter((row) => row.queue === queue), page, counting));
}
