// The screens that only list: connections, exchanges and schedules.
import { address, card, count, duration, element, linkTo, localTime, queueLink, span, table } from "./view.js";

const ROWS_SHOWN = 200, QUEUES_NAMED = 5;

const titled = (title, shown, all, which = "first") => [title, " ", element("small", {}, shown < all ? `the ${which} ${count(shown)} of ${count(all)}` : count(all))];
const exchangeName = (name) => name || span("quiet", "the default (amq.topic)");

export async function connectionsScreen(client, _, overview) {
  const rows = await client.command("connections", { limit: ROWS_SHOWN });
  rows.sort((a, b) => a.name.localeCompare(b.name) || a.address.localeCompare(b.address));
  const queues = ({ queues }) => [...queues.slice(0, QUEUES_NAMED).flatMap((name) => [queueLink(name), " "]), queues.length > QUEUES_NAMED && "…"];
  return [card(titled("Connections", rows.length, rows.length < ROWS_SHOWN ? rows.length : overview.connections, "busiest"), [],
    table({ id: "connection-table", rows, keyOf: (one) => one.address, empty: "No connections." }, [
      ["Name", "text", (one) => one.name || "–"],
      ["Protocol", "", (one) => one.protocol],
      ["Address", "nowrap", (one) => one.address],
      ["User", "text", (one) => one.user ?? ""],
      ["Queues", "text", queues],
      ["Unacked", "number", (one) => count(one.unacked)],
      ["Oldest unacked", "number", (one) => duration(one.oldest_unacked_age)],
    ]))];
}

export async function exchangesScreen(client) {
  const all = await client.command("exchanges"), rows = all.slice(0, ROWS_SHOWN);
  return [card(titled("Exchanges", rows.length, all.length), [], table({ id: "exchange-table", rows, keyOf: ({ name }) => name }, [
    ["Name", "text", ({ name }) => exchangeName(name)],
    ["Kind", "", ({ kind }) => kind],
    ["", "actions", ({ name }) => linkTo(address("publish", { exchange: name }), "Publish", "button")],
  ]))];
}

export async function schedulesScreen(client) {
  const all = await client.command("schedules"), rows = all.slice(0, ROWS_SHOWN);
  const empty = "No schedules. Add a [schedules.NAME] table to the config file, and run hanmq reload.";
  return [card(titled("Schedules", rows.length, all.length), [], table({ id: "schedule-table", rows, keyOf: ({ name }) => name, empty }, [
    ["Name", "text", ({ name }) => name],
    ["Cron", "code nowrap", ({ cron }) => cron],
    ["Time zone", "", ({ timezone }) => timezone],
    ["Key", "text", ({ key, exchange }) => (exchange ? `${key} at ${exchange}` : key)],
    ["Next, in your time", "nowrap", ({ next }) => localTime(next)],
  ]))];
}
