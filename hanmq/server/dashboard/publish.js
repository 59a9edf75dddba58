// Publishing by hand. The form says where a message would go, and then where it went.
import { makeQueue } from "./actions.js";
import { parseJSON } from "./hanmq.js";
import { asWritten, explain, link, onItsOwn } from "./link.js";
import { button, byId, card, element, field, linkTo, plural, queueLink, span, textInput, update } from "./view.js";

let publishing = false;

const namesOf = ({ queues, count }) => [...queues.flatMap((name, index) => [index > 0 && ", ", queueLink(name)]), count > queues.length && ", …"];
const typed = (form, name) => form?.elements[name].value.trim();

function outcomeOf(routed, route, key, exchange) {
  if (routed && route.count) return [span("good", `Published to ${plural(routed, "queue")}`), ": ", ...namesOf(route)];
  const fate = route.unroutable === "drop" ? ["it was dropped."] : ["it is among the ", linkTo("#dead-letters", "dead letters"), ", from where it can be replayed."];
  return [span("warn", "No queue is bound to that key, so ", ...fate), " ", button("Make a queue for it", () => makeQueue(key, exchange))];
}

async function publish(event) {
  event.preventDefault();
  if (publishing) return;
  publishing = true;
  const form = event.target, key = typed(form, "routing"), exchange = typed(form, "exchange"), { content, json } = form.elements;
  const show = (...parts) => byId("outcome") && update(byId("outcome"), ...parts);
  show(span("quiet", "Publishing…"));
  try {
    const value = json.checked ? parseJSON(content.value, asWritten) : content.value;
    show(...(await onItsOwn(async (client) => {
      const route = await client.command("route", { key, exchange });
      return outcomeOf(await client.publish(value, key, { exchange }), route, key, exchange);
    })));
  } catch (error) {
    show(span("bad", error instanceof SyntaxError ? `The content is not JSON: ${error.message}` : explain(error)));
  }
  publishing = false;
}

async function previewOf(client, key, exchange) {
  try {
    const route = await client.command("route", { key, exchange });
    if (route.count) return [`It will enter ${plural(route.count, "queue")}: `, ...namesOf(route)];
    return [`No queue is bound to this key, so it would ${route.unroutable === "drop" ? "be dropped" : "become a dead letter"}.`];
  } catch (error) {
    if (error.code === "unconfirmed") throw error;
    return [error.message];
  }
}

export async function publishScreen(client, { exchange = "" }) {
  const form = byId("publish-form"), preview = await previewOf(client, typed(form, "routing") ?? "", typed(form, "exchange") ?? exchange);
  return [card("Publish a message", [], element("form", { id: "publish-form", onsubmit: publish },
    field("Routing key", textInput("routing", { placeholder: "orders.new", oninput: () => link.refresh() })),
    field("Exchange", textInput("exchange", { placeholder: "The default", defaultValue: exchange, oninput: () => link.refresh() })),
    field("Content", element("textarea", { name: "content", rows: 6, spellcheck: false })),
    element("label", { className: "check" }, element("input", { name: "json", type: "checkbox" }), "The content is JSON"),
    element("button", { className: "primary" }, "Publish"),
    element("p", { id: "outcome", role: "status", keepsChildren: true }),
    element("p", { id: "preview", className: "quiet" }, preview)))];
}
