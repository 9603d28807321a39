// The photos on the page, and the work that each still needs.

import { preview, request } from "./api.js";
import { Card } from "./card.js";
import { connect, connection, identity, needsConnecting } from "./connection.js";
import { downloadCsv, downloadJson } from "./downloads.js";
import { twinsOf } from "./twins.js";

const AT_ONCE = 4;
// So that a photo which itself breaks the connection is not sent for ever.
const TRIES = 3;

const $ = (id) => document.getElementById(id);
const chosen = () => cards.filter((card) => card.chosen);
const elements = (some) => some.map((card) => card.element);

let cards = [];
let pair = [];
let cleared = [];
const busy = new Map(); // for each card with a request in progress, what ends that request
let stopPair = new AbortController();

async function add(files) {
  if (!files.length) return;
  const twins = await twinsOf(files, cards);
  const added = files.map((file, index) => {
    // Firefox reads a changed file's new content through the old card, which then only seems to show it.
    const card = twins[index]?.file.lastModified === file.lastModified ? twins[index] : new Card(file, refresh, retry, reselect);
    card.file = file;
    card.renew();
    return card;
  });
  for (const twin of twins) twin?.element.remove();
  cards = [...new Set([...added, ...cards.filter((card) => card.element.isConnected)])];
  $("results").prepend(...elements(added));
  connect(); // The server may have another model by now.
  refresh();
}

function retry(...some) {
  for (const card of some) card.renew();
  if (some.some((card) => pair.includes(card) && !card.answer)) compare(pair);
  connect();
  refresh();
}

/** The answer that is on its way is for the card's earlier box. */
function reselect(card) {
  busy.get(card)?.abort();
  refresh();
}

/** Ends the requests in progress, and drops whatever another model said. */
function startOver() {
  for (const stop of [...busy.values(), stopPair]) stop.abort();
  stopPair = new AbortController();
  showPair([]);
  for (const card of cards) if (card.asked && card.asked !== identity(connection.model)) card.wait();
}

function refresh() {
  while (connection.ready && busy.size < AT_ONCE) {
    const idle = [...pair, ...cards].filter((card) => !busy.has(card));
    const next = idle.find((card) => card.wantsPicture) ?? idle.find((card) => card.waiting && !pair.includes(card));
    if (!next) break;
    work(next);
  }
  const count = (test) => cards.filter(test).length;
  const [answered, failed] = [count((card) => card.answer), count((card) => card.error)];
  const unknown = count((card) => card.answer?.unknown);
  const parts = [`${answered} of ${cards.length} classified`, unknown && `${unknown} unknown`, failed && `${failed} failed`];
  $("status").textContent = cards.length ? parts.filter(Boolean).join(" · ") : "";
  $("tools").hidden = !cards.length;
  $("regions-switch").hidden = !connection.model?.regions.length && connection.model?.preprocessing.resize !== "zoom";
  $("compare").hidden = !connection.model?.pairs;
  $("compare").disabled = chosen().length !== 2;
  $("retry").hidden = failed < 2;
  $("undo").hidden = !cleared.length;
}

async function work(card) {
  busy.set(card, new AbortController());
  const { signal } = busy.get(card);
  try {
    if (card.answer) card.picture = URL.createObjectURL(await preview(card.file, signal));
    else await classify([card], signal);
  } catch (error) {
    if (signal.aborted || (reconnects(error) && ++card.failures < TRIES)) card.postpone();
    else card.fail(error.message);
  }
  busy.delete(card);
  refresh();
}

async function classify(some, signal) {
  const { model } = connection;
  const [{ box }] = some;
  const { send, curl } = request(model, some.map((card) => card.file), box);
  const canCompare = model.pairs && some.length === 1 && !box; // A pair takes no box.
  for (const card of some) card.begin(identity(model));
  (await send(signal)).forEach((answer, index) => some[index].show(answer, curl, canCompare));
}

function reconnects(error) {
  if (needsConnecting(error)) connect();
  return needsConnecting(error);
}

async function compare(two) {
  const { signal } = stopPair;
  const own = two.map((card) => Object.assign(new Card(card.file, refresh, retry), { picture: card.picture }));
  showPair(own);
  $("pair").focus();
  try {
    await classify(own, signal);
  } catch (error) {
    if (signal.aborted) return;
    reconnects(error);
    for (const card of own) card.fail(error.message);
  }
  refresh();
}

function showPair(two) {
  pair = two;
  $("pair").querySelector(".cards").replaceChildren(...elements(pair));
  $("pair").hidden = !pair.length;
}

function clear() {
  for (const card of cleared) if (card.picture) URL.revokeObjectURL(card.picture);
  [cleared, cards] = [cards, []];
  $("results").replaceChildren();
  startOver();
  refresh();
  $("undo").focus();
}

async function undo() {
  const earlier = cleared.splice(0);
  const twins = await twinsOf(earlier.map((card) => card.file), cards);
  const restored = earlier.filter((_, index) => !twins[index]);
  cards.push(...restored);
  $("results").append(...elements(restored));
  startOver();
  refresh();
  $("pick").focus();
}

connection.onchange = (isAnotherModel) => {
  if (isAnotherModel) startOver();
  refresh();
};
$("pick").onclick = () => $("files").click();
$("shoot").onclick = () => $("camera").click();
$("files").onchange = $("camera").onchange = ({ target }) => {
  add([...target.files]);
  target.value = ""; // so that the same file can be chosen again
};
$("results").onchange = refresh;
$("compare").onclick = () => compare(chosen());
$("retry").onclick = () => retry(...cards);
$("csv").onclick = () => downloadCsv(cards);
$("json").onclick = () => downloadJson(cards);
$("clear").onclick = clear;
$("undo").onclick = undo;
document.addEventListener("paste", (event) => add([...event.clipboardData.files]));
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") add([...event.dataTransfer.files]);
  });
}
connect();
