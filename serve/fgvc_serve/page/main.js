import { Refusal, call, hasKey, request, setKey } from "./api.js";
import { Card } from "./card.js";
import { downloadCsv, downloadJson } from "./downloads.js";

const AT_ONCE = 4;

const $ = (id) => document.getElementById(id);
const model = () => models[$("model").selectedIndex];
const chosen = () => cards.filter((card) => card.answer && card.chosen);
const say = (text) => ($("status").textContent = text);

let models = [];
let cards = [];
// The work for the model that is chosen now.
let round = { waiting: [], running: 0, stop: new AbortController() };

async function connect() {
  try {
    models = (await (await call("models")).json()).models;
  } catch (error) {
    return say(explained(error));
  }
  $("key-form").hidden = true;
  $("model").replaceChildren(...models.map(({ name }) => new Option(name)));
  $("model").disabled = false;
  startOver();
}

function explained(error) {
  if (error.code !== "unauthorized") return error instanceof Refusal ? error.message : "The server cannot be reached.";
  $("key-form").hidden = false;
  $("key").select();
  return hasKey() ? "That key is not accepted." : "Enter the key to go on.";
}

function startOver() {
  round.stop.abort();
  round = { waiting: [], running: 0, stop: new AbortController() };
  $("pair").hidden = true;
  if (model()) {
    const { labels, method, backbone, device, pairs, regions, detects_unknown } = model();
    const caveat = detects_unknown ? "" : " · it never says “unknown”";
    $("about").textContent = `${labels.length} classes · ${method} on ${backbone} · ${device}${caveat}`;
    $("compare").hidden = !pairs;
    $("regions-switch").hidden = !regions.length;
  }
  enqueue(cards);
}

function add(files) {
  const added = [...files].map((file) => new Card(file));
  cards = [...added, ...cards];
  $("results").prepend(...added.map((card) => card.element));
  enqueue(added);
}

function enqueue(more) {
  for (const card of more) card.wait();
  round.waiting.push(...more);
  while (model() && round.waiting.length && round.running < AT_ONCE) work(round);
  refresh();
}

async function work(own) {
  own.running++;
  while (own.waiting.length && own === round) {
    await classify(own.waiting.shift(), own.stop.signal);
    refresh();
  }
  own.running--;
}

async function classify(card, signal) {
  const { send, curl } = request(model().name, [card.file]);
  try {
    // Only a JPEG is sure to be shown, and turned, as the server sees it.
    const showable = await isJpeg(card.file);
    const answer = await send(signal);
    card.picture ??= URL.createObjectURL(showable ? card.file : await (await call("preview", card.file, signal)).blob());
    if (!signal.aborted) card.show(answer, curl, model().pairs);
  } catch (error) {
    if (!signal.aborted) card.fail(explained(error));
  }
}

async function isJpeg(file) {
  try {
    const [first, second] = new Uint8Array(await file.slice(0, 2).arrayBuffer());
    return first === 0xff && second === 0xd8;
  } catch {
    throw new Refusal("This cannot be read: it is a folder, or has moved. Choose the photos themselves.");
  }
}

async function compare() {
  const two = chosen();
  const { signal } = round.stop;
  const { send, curl } = request(model().name, two.map((card) => card.file));
  const pair = two.map((card) => Object.assign(new Card(card.file), { picture: card.picture }));
  $("pair").querySelector(".cards").replaceChildren(...pair.map((card) => card.element));
  $("pair").hidden = false;
  $("pair").focus();
  try {
    (await send(signal)).results.forEach((answer, index) => pair[index].show(answer, curl, false));
  } catch (error) {
    if (!signal.aborted) for (const card of pair) card.fail(explained(error));
  }
}

function refresh() {
  const count = (test) => cards.filter(test).length;
  const [answered, failed] = [count((card) => card.answer), count((card) => card.error)];
  const unknown = count((card) => card.answer?.unknown);
  $("tools").hidden = !cards.length;
  $("compare").disabled = chosen().length !== 2;
  $("csv").disabled = $("json").disabled = answered + failed < cards.length;
  const parts = [`${answered} of ${cards.length} classified`, unknown && `${unknown} unknown`, failed && `${failed} failed`];
  if (model()) say(cards.length ? parts.filter(Boolean).join(" · ") : "");
}

function clear() {
  for (const card of cards) if (card.picture) URL.revokeObjectURL(card.picture);
  cards = [];
  $("results").replaceChildren();
  startOver();
  $("pick").focus();
}

$("key-form").onsubmit = (event) => {
  event.preventDefault();
  setKey($("key").value.trim());
  connect();
};
$("model").onchange = startOver;
$("pick").onclick = () => $("files").click();
$("shoot").onclick = () => $("camera").click();
$("files").onchange = $("camera").onchange = ({ target }) => {
  add(target.files);
  target.value = ""; // so that the same file can be chosen again
};
$("results").onchange = refresh;
$("compare").onclick = compare;
$("csv").onclick = () => downloadCsv(cards);
$("json").onclick = () => downloadJson(cards);
$("clear").onclick = clear;
document.addEventListener("paste", (event) => add(event.clipboardData.files));
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") add(event.dataTransfer.files);
  });
}
connect();
