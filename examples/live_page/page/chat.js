import { HanMQ } from "/hanmq.js";
import { broker } from "/settings.js";

const PAGE = 50, NOTIFICATIONS_KEPT = 500;
const STATES = { connected: "Connected", reconnecting: "Offline. Reconnecting…", closed: "Disconnected" };
const MISSING = "Some messages were dropped before this tab could get them.";

const byId = (id) => document.getElementById(id);
const user = new URLSearchParams(location.search).get("user") ?? "alice";

// Text goes in as text, never as markup.
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function showProblem(error) {
  Object.assign(byId("problem"), { textContent: error?.message ?? "", hidden: !error });
}

async function logIn() {
  const response = await fetch(`/token?${new URLSearchParams({ user })}`);
  if (response.status === 422) throw new Error("A name is up to 40 letters, digits, _ and -. Change ?user= in the address.");
  if (!response.ok) throw new Error(`Logging in failed with HTTP ${response.status}.`);
  return response.json();
}

function showStatus(state) {
  Object.assign(byId("status"), { textContent: STATES[state] }).dataset.state = state;
  if (state === "connected") showProblem(null);
}

const client = new HanMQ(broker, { token: logIn, keepalive: 3, onStatus: showStatus, onError: showProblem });

// Rooms. Each is a key in the one stream.

let room;

function line({ id, user: author, date, content }) {
  const time = element("time", "", new Date(date).toLocaleTimeString([], { hour: "2-digit", minute: "2-digit" }));
  const text = typeof content === "string" ? content : "(not text)";
  const item = element("li", author === user ? "own" : "", element("b", "", author ?? "the app"), time, element("p", "", text));
  item.dataset.id = id;
  return item;
}

function append(list, item) {
  const scroller = byId("scroller"), atEnd = scroller.scrollHeight - scroller.scrollTop < scroller.clientHeight + 60;
  list.append(item);
  if (list !== room.list) return;
  if (list.children.length === PAGE) byId("earlier").hidden = false;
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function enterRoom() {
  const links = [...document.querySelectorAll("nav a")];
  const chosen = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) link.classList.toggle("chosen", link === chosen);
  byId("room").textContent = chosen.hash;
  byId("earlier").hidden = true;

  const key = `room.${chosen.textContent}`, list = byId("messages").cloneNode();
  byId("messages").replaceWith(list);
  room?.joined.then((subscription) => subscription?.unsubscribe());
  const onGap = () => append(list, element("li", "gap", MISSING));
  const joined = client.subscribe("chat", (message) => append(list, line(message)), { keys: [key], last: PAGE, onGap });
  room = { key, list, joined: joined.catch(showProblem) };
}

async function showEarlier() {
  const asked = room, { key, list } = room, scroller = byId("scroller");
  if (asked.loading || byId("earlier").hidden) return;
  asked.loading = true;
  try {
    const before = Number(list.querySelector("[data-id]").dataset.id);
    const messages = await client.history("chat", { keys: [key], before, limit: PAGE });
    if (room !== asked) return;
    const fromEnd = scroller.scrollHeight - scroller.scrollTop;
    list.prepend(...messages.map(line));
    byId("earlier").hidden = !messages.length;
    scroller.scrollTop = scroller.scrollHeight - fromEnd;
  } catch (error) {
    showProblem(error);
  } finally {
    asked.loading = false;
  }
}

function send(event) {
  event.preventDefault();
  const { text } = event.target.elements, written = text.value;
  text.value = "";
  client.publish(written, room.key).catch((error) => {
    text.value ||= written;
    showProblem(error);
  });
}

// Notifications. The tab keeps those that it has shown, and `remember` has it go on behind them after a reload.

const notifications = JSON.parse(sessionStorage.getItem(`notifications ${user}`) ?? "[]");
const showNotification = (text) => byId("notifications").prepend(element("li", text === MISSING ? "gap" : "", text));

function notify(text) {
  showNotification(text);
  if (notifications.push(text) > NOTIFICATIONS_KEPT) {
    notifications.shift();
    byId("notifications").lastChild.remove();
  }
  sessionStorage.setItem(`notifications ${user}`, JSON.stringify(notifications));
}

byId("me").textContent = `You are ${user}`;
byId("earlier").onclick = showEarlier;
byId("scroller").onscroll = ({ target }) => target.scrollTop < 40 && showEarlier();
document.querySelector("form").onsubmit = send;
window.onhashchange = enterRoom;
enterRoom();
notifications.forEach(showNotification);
const options = { keys: [`user.${user}`], last: PAGE, remember: true, onGap: () => notify(MISSING) };
client.subscribe("chat", ({ content }) => notify(String(content)), options).catch(showProblem);
