// Which models the server has, which one is chosen, and the key that the server may want.

import { hasKey, listModels, setKey } from "./api.js";

const RETRY_SECONDS = 2;

const $ = (id) => document.getElementById(id);

/** Photos are sent only while it is `ready`. `onchange` is told whether the model is another. */
export const connection = { ready: false, model: null, onchange: null };

let models = [];
let latest, timer;

/** Whether `connect` may remove this failure's cause. */
export const needsConnecting = ({ code }) => ["unreachable", "unauthorized", "unknown_model", "model_changed"].includes(code);

export async function connect() {
  clearTimeout(timer);
  connection.ready = false;
  const own = (latest = listModels());
  const outcome = await own.catch((error) => error);
  if (own !== latest) return;
  const wantsKey = outcome.code === "unauthorized";
  const outage = outcome instanceof Error && !wantsKey ? `${outcome.message} This page keeps trying.` : "";
  // A screen reader would read it out at every try.
  if ($("outage").textContent !== outage) $("outage").textContent = outage;
  $("key-form").hidden = !wantsKey;
  if (wantsKey) askForKey();
  else if (outage) timer = setTimeout(connect, 1000 * RETRY_SECONDS);
  else offer(outcome);
}

function offer(served) {
  // The user may have the list open.
  if (names(served) !== names(models)) $("model").replaceChildren(...served.map(({ name }) => new Option(name, name)));
  models = served;
  const before = connection.model;
  const model = models.find(({ name }) => name === before?.name) ?? models[0];
  $("model").value = model.name;
  $("model").disabled = false;
  connection.ready = true;
  choose(model);
  if (before && identity(before) !== identity(model)) {
    $("change").firstChild.textContent = `The server now has ${title(model)} in place of ${title(before)}. All answers here are the new model's.`;
    $("change").hidden = false;
  }
}

const names = (some) => JSON.stringify(some.map(({ name }) => name));
const title = ({ name, version, variant }) => `“${name}” (${version}, ${variant})`;
export const identity = (model) => `${title(model)} ${model.cascade_threshold}`;

function choose(model) {
  const changed = !connection.model || identity(connection.model) !== identity(model);
  const { labels, method, backbone, version, variant, device, detects_unknown } = (connection.model = model);
  const caveat = detects_unknown ? "" : " · it never says “unknown”";
  $("about").textContent = `${labels.length} classes · ${method} on ${backbone} · ${version} · ${variant} on ${device}${caveat}`;
  if (changed) $("change").hidden = true;
  connection.onchange(changed);
}

function askForKey() {
  $("key-fault").textContent = hasKey() ? "That key is not accepted." : "";
  $("key-form").scrollIntoView({ block: "center" });
  $("key").focus();
  $("key").select();
}

$("key-form").onsubmit = (event) => {
  event.preventDefault();
  $("key-fault").textContent = "";
  setKey($("key").value.trim());
  connect();
};
$("model").onchange = ({ target }) => choose(models[target.selectedIndex]);
$("change").lastChild.onclick = () => ($("change").hidden = true);
// Whoever restarts the server does it in another window.
window.addEventListener("focus", connect);
