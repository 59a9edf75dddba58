// Connections to the broker. None connects again by itself, so nothing is ever carried out later than it was asked.
import { Digits, HanMQ } from "./hanmq.js";

export const NOT_CONNECTED = "Not connected to the broker, so nothing was done.";
export const asWritten = (text) => new Digits(text);

export const link = {
  live: false,
  changes: 0, // goes up when what a list of messages shows may have changed
  refresh() {},
};

export function connect(timeout, token = sessionStorage.token) {
  // A call meets the same errors as `onError`, and shows them.
  return new HanMQ(location.origin + location.pathname, { name: "dashboard", token, timeout, reconnect: false, onError() {} });
}

/** On a connection of its own, so that the page goes on during a long one. */
export async function onItsOwn(work) {
  if (!link.live) throw new Error(NOT_CONNECTED);
  const client = connect(3600);
  try {
    await client.command("exchanges").catch((error) => Promise.reject(error.code === "unconfirmed" ? new Error(NOT_CONNECTED) : error));
    return await work(client);
  } finally {
    client.close();
  }
}

export function changed() {
  link.changes++;
  link.refresh();
}

export const explain = (error) => (error.code === "unconfirmed" ? `${error.message} It may or may not have been done.` : error.message);
