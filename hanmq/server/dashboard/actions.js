// What an operator can change. An action on messages is fenced by the last id that it saw, so it spares newcomers.
import { act } from "./dialog.js";
import { address, count, depthOf, field, plural, quoted, textInput } from "./view.js";

const NONE_FREE = "What a consumer holds stays with it, and the rest may have gone meanwhile.";

async function fenced(client, queue, filters) {
  return { queue, ...filters, up_to: (await client.command("inspect", { queue })).last_id };
}

const outOf = (did, done, planned) => ({
  text: `${did} ${plural(done, "message")}.${done < planned ? ` The other ${count(planned - done)} had gone, or a consumer holds them.` : ""}`,
  warn: done < planned,
});

/** `which` says the filters in words, as in " with the id 7". */
export function purge(queue, filters = {}, which = "") {
  act("Purge", async (client) => {
    const chosen = await fenced(client, queue, filters), limit = await client.command("purge", { ...chosen, dry_run: true });
    if (!limit) return { text: `There is nothing to delete in ${quoted(queue)}${which}. ${NONE_FREE}` };
    return {
      text: `Delete ${plural(limit, "message")}${which} from ${quoted(queue)}, for good? Any that arrive meanwhile stay.`,
      verb: `Delete ${count(limit)}`,
      run: async (client) => outOf("Deleted", await client.command("purge", { ...chosen, limit }), limit),
    };
  }, { danger: true });
}

const staying = (reasons, stay) => Object.entries(reasons).map(([why, number]) => ` ${count(number)} ${stay}: ${why}.`).join("");

export function replay(queue, filters = {}, which = "") {
  act("Replay", async (client) => {
    const chosen = await fenced(client, queue, filters), { replayed, reasons } = await client.command("replay", { ...chosen, dry_run: true });
    if (!replayed) return { text: `Nothing in ${quoted(queue)}${which} can be replayed.${staying(reasons, "must stay") || ` ${NONE_FREE}`}` };
    return {
      text: `Send ${plural(replayed, "dead letter")}${which} from ${quoted(queue)} back to where each came from?${staying(reasons, "will stay")}`,
      verb: `Replay ${count(replayed)}`,
      async run(client) {
        const done = await client.command("replay", chosen);
        if (!done.remaining) return outOf("Replayed", done.replayed, replayed);
        return { text: `Replayed ${plural(done.replayed, "message")}.${staying(done.reasons, "stayed")}`, warn: true };
      },
    };
  });
}

export function move(queue, filters = {}, which = "") {
  act("Move", async (client, { to }) => {
    if (!(to = to.trim())) return { text: `Name the queue to move the messages of ${quoted(queue)}${which} to.` };
    const chosen = { ...(await fenced(client, queue, filters)), to }, limit = await client.command("move", { ...chosen, dry_run: true });
    if (!limit) return { text: `There is nothing to move in ${quoted(queue)}${which}. ${NONE_FREE}` };
    return {
      text: `Move ${plural(limit, "message")}${which} from ${quoted(queue)} to ${quoted(to)}? Any that arrive meanwhile stay.`,
      verb: `Move ${count(limit)}`,
      run: async (client) => outOf("Moved", await client.command("move", { ...chosen, limit }), limit),
    };
  }, { fields: () => [field("To the queue", textInput("to"))] });
}

const keptAfter = ({ temporary }) => (temporary ? " It is temporary, and this makes it an ordinary, durable queue." : "");

export function setPaused({ name: queue }, paused) {
  act(paused ? "Pause" : "Resume", async (client) => {
    const now = await client.command("inspect", { queue }), to = `from ${quoted(queue)} to its ${plural(now.subscribers, "subscriber")}`;
    return {
      text: (paused ? `Stop deliveries ${to}? Publishing goes on.` : `Deliver again ${to}? ${count(now.ready)} are ready.`) + keptAfter(now),
      run: (client) => client.command(paused ? "pause" : "resume", { queue }).then(() => `${quoted(queue)} is ${paused ? "paused" : "delivering"}.`),
    };
  });
}

export function limit({ name: queue, settings }) {
  act("Limit", async (client, values) => {
    const now = await client.command("inspect", { queue }), rate = values.rate.trim() ? Number(values.rate) : null;
    if (rate !== null && !(rate > 0 && rate <= 1e9)) return { text: "Give a number above 0, such as 50 or 0.5, or nothing for no limit." };
    const words = (one) => (one === null ? "no limit" : `at most ${one} deliveries a second`);
    if (rate === now.settings.rate_limit) return { text: `${quoted(queue)} has ${words(rate)}.` };
    return {
      text: `Change ${quoted(queue)} from ${words(now.settings.rate_limit)} to ${words(rate)}?${keptAfter(now)}`,
      run: (client) => client.command("declare", { queue, rate_limit: rate }).then(() => `${quoted(queue)} now has ${words(rate)}.`),
    };
  }, { fields: () => [field("Deliveries a second", textInput("rate", { defaultValue: settings.rate_limit ?? "", inputMode: "decimal" }))] });
}

export function deleteQueue({ name: queue }) {
  act("Delete", async (client) => {
    const now = await client.command("inspect", { queue });
    const goes = `its ${plural(depthOf(now), "message")} and any that arrive first, and its ${plural(now.settings.bindings.length, "binding")}`;
    return {
      text: `Delete the queue ${quoted(queue)} for good, with ${goes}? ${plural(now.subscribers, "subscriber")} will be cut off.`,
      async run(client) {
        const gone = await client.command("delete", { queue });
        location.hash = "queues";
        return `Deleted ${quoted(queue)} and ${plural(gone, "message")}.`;
      },
    };
  }, { danger: true });
}

export function makeQueue(key = "", exchange = "") {
  const fields = () => [
    field("Name", textInput("name", { defaultValue: key })),
    field("Keys that it takes, with spaces between; by default its name", textInput("keys", { defaultValue: key, placeholder: "orders.#" })),
    field("For a stream: the seconds for which it keeps messages", textInput("retain", { inputMode: "numeric" })),
  ];
  act("Make a queue", async (client, values) => {
    const queue = values.name.trim(), retain = values.retain.trim() ? Number(values.retain) : undefined;
    if (!queue || retain <= 0 || Number.isNaN(retain)) return { text: queue ? "The seconds are a number above 0." : "Give it a name." };
    if ((await client.command("browse", { names: [queue] })).queues.length) return { text: `${quoted(queue)} exists already.`, style: "warn" };
    const keys = values.keys.trim() ? values.keys.trim().split(/,?\s+/) : [queue], kind = retain ? "stream" : "queue";
    return {
      text: `Make the durable ${kind} ${quoted(queue)}, which takes ${keys.map(quoted).join(", ")}${exchange && ` from ${quoted(exchange)}`}?`,
      verb: "Make it",
      async run(client) {
        await client.command("declare", { queue, retain, bindings: keys.map((key) => ({ exchange, key })) });
        location.hash = address("queue", { name: queue });
        return `Made the ${kind} ${quoted(queue)}.`;
      },
    };
  }, { fields });
}
