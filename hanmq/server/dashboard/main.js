// The page: it asks the broker for what the open screen shows, and says plainly when that is out of date.
import { lettersScreen } from "./letters.js";
import { connect, link } from "./link.js";
import { connectionsScreen, exchangesScreen, schedulesScreen } from "./lists.js";
import { publishScreen } from "./publish.js";
import { queueScreen } from "./queue.js";
import { queuesScreen } from "./queues.js";
import { byId, card, element, linkTo, short, update } from "./view.js";

const SCREENS = {
  queues: queuesScreen, queue: queueScreen, "dead-letters": lettersScreen, connections: connectionsScreen,
  exchanges: exchangesScreen, schedules: schedulesScreen, publish: publishScreen,
};
const REFRESH_MS = 1500, STALE_MS = 2500, GIVE_UP_SECONDS = 8;
let watcher, refreshTimer, shownAt, refreshing = false, wanted = false, loggedOut = false;

function openScreen() {
  const [name, query] = location.hash.slice(1).split("?");
  return { name: Object.hasOwn(SCREENS, name) ? name : "queues", parameters: Object.fromEntries(new URLSearchParams(query)) };
}

function setStatus(text, live = false) {
  link.live = live;
  update(byId("status"), text);
  byId("status").className = live ? "live" : "";
  const stale = !live && !loggedOut;
  byId("main").classList.toggle("stale", stale);
  byId("outage").hidden = !stale;
  update(byId("outage"), stale && `Not connected to the broker.${shownAt ? ` What you see is from ${shownAt.toLocaleTimeString("sv")}.` : ""} Trying again.`);
}

async function contentOfScreen({ name, parameters }, overview) {
  try {
    return await SCREENS[name](watcher, parameters, overview);
  } catch (error) {
    if (["unconfirmed", "unauthorized", "forbidden", undefined].includes(error.code)) throw error;
    return [card("This cannot be shown", [linkTo("#queues", "All queues", "button")], element("p", {}, error.message))];
  }
}

async function showScreen() {
  const hash = location.hash, screen = openScreen();
  const overview = await watcher.command("overview"), content = !loggedOut && (await contentOfScreen(screen, overview));
  if (hash !== location.hash || loggedOut) return;
  update(byId("main"), element("div", { key: `${screen.name} ${screen.parameters.name}`, className: "screen" }, content));
  for (const tab of byId("nav").children) tab.ariaCurrent = tab.hash.replace(/s$/, "") === `#${screen.name}`.replace(/s$/, "") ? "page" : null;
  Object.assign(byId("dead-badge"), { textContent: short(overview.dead_letters), hidden: !overview.dead_letters });
  document.title = `${screen.parameters.name ?? screen.name} · HanMQ`;
  byId("nav").hidden = false;
  byId("log-out").hidden = !sessionStorage.token;
  shownAt = new Date();
  const epoch = overview.epoch ? `, epoch ${overview.epoch}` : "";
  setStatus(overview.storage_full ? "The disk is full" : `${overview.role}${epoch} · v${overview.version}`, true);
  byId("status").classList.toggle("bad", overview.storage_full);
}

/** One at a time: a call that comes meanwhile is made straight after. */
async function refresh() {
  clearTimeout(refreshTimer);
  wanted = refreshing;
  if (refreshing || loggedOut) return;
  refreshing = true;
  const late = setTimeout(() => setStatus("No answer"), STALE_MS);
  try {
    watcher ??= connect(GIVE_UP_SECONDS);
    await showScreen();
  } catch (error) {
    if (["unauthorized", "forbidden"].includes(error.code)) logOut(sessionStorage.token ? error.message : "");
    else if (!loggedOut) setStatus("Not connected");
    hangUp();
    if (!error.code) reportError(error);
  }
  clearTimeout(late);
  refreshing = false;
  if (wanted || !document.hidden) refreshTimer = setTimeout(refresh, wanted ? 0 : REFRESH_MS);
}

function hangUp() {
  watcher?.close();
  watcher = undefined;
}

function logOut(reason) {
  delete sessionStorage.token;
  loggedOut = true;
  hangUp();
  setStatus("Not logged in");
  update(byId("main"));
  update(byId("login-error"), reason);
  byId("dialog").close();
  byId("nav").hidden = byId("log-out").hidden = true;
  byId("login").hidden = false;
  byId("login").elements.token.focus();
}

byId("login").onsubmit = async (event) => {
  event.preventDefault();
  const token = event.target.elements.token.value.trim(), trial = connect(GIVE_UP_SECONDS, token);
  event.target.reset();
  try {
    await trial.command("overview");
    sessionStorage.token = token;
    byId("login").hidden = true;
    loggedOut = false;
    refresh();
  } catch (error) {
    logOut(error.code === "unconfirmed" ? "Not connected to the broker. Try again when it is back." : error.message);
  }
  trial.close();
};

byId("log-out").onclick = () => logOut("");
byId("theme").onclick = () => {
  const dark = (localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches && "dark")) === "dark";
  document.documentElement.dataset.theme = localStorage.theme = dark ? "light" : "dark";
};
// The second click of a double click would land on whatever has taken the first one's place.
addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}, true);
addEventListener("hashchange", () => {
  link.changes++;
  refresh();
});
document.addEventListener("visibilitychange", refresh);

document.documentElement.dataset.theme = localStorage.theme ?? "";
link.refresh = refresh;
refresh();
