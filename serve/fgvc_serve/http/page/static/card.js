// One photo with its answer. Labels and names are only ever set as text.

import { PartSelection, placed } from "./selection.js";

// From faint purple to bright yellow: red, green, blue and opacity.
const HEAT = [[70, 0, 160, 0], [170, 35, 150, 25], [230, 100, 90, 95], [252, 175, 50, 150], [250, 250, 60, 185]];
const HEAT_SIDE = 128;

const clone = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);
const percent = (share) => (share > 0.999 ? "> 99.9 %" : share < 0.001 ? "< 0.1 %" : `${(100 * share).toFixed(1)} %`);

/** A name such as `Least_Flycatcher` may wrap where its spaces would be. */
function setLabel(element, label) {
  element.replaceChildren(...label.split(/(?<=_)/).flatMap((word) => [word, document.createElement("wbr")]));
}

export class Card {
  asked = null; // the model that its answer or error comes from
  failures = 0;
  #inView = false;
  #selection;

  /** Without `onselect`, no part of the photo can be selected. */
  constructor(file, onview, onretry, onselect) {
    this.file = file;
    this.element = clone("card");
    this.part = (selector) => this.element.querySelector(selector);
    this.part(".name").textContent = this.part(".name").title = file.name;
    this.part("img").alt = file.name;
    this.part(".choose input").setAttribute("aria-label", `Compare ${file.name}`);
    this.part(".curl").addEventListener("click", () => this.#copyCurl());
    this.part(".retry").addEventListener("click", () => onretry(this));
    if (onselect) {
      this.#selection = new PartSelection(this.part, () => {
        // If the card shrank until its next answer, the page might scroll under the pointer.
        this.element.style.minHeight = `${this.element.offsetHeight}px`;
        this.failures = 0;
        this.wait();
        onselect(this);
      });
    }
    const note = (entries) => {
      this.#inView = entries.at(-1).isIntersecting;
      if (this.wantsPicture) onview();
    };
    new IntersectionObserver(note, { rootMargin: "100% 0px" }).observe(this.element);
    this.wait();
  }

  get box() {
    return this.#selection?.box ?? null;
  }

  get picture() {
    return this.part("img").getAttribute("src");
  }

  set picture(url) {
    if (url) this.part("img").src = url;
  }

  /**
   * The server makes every picture, since a browser may turn a photo otherwise than the model saw it.
   * That takes a second upload, so it is left until someone looks.
   */
  get wantsPicture() {
    return this.answer && this.#inView && !this.picture && !this.part(".no-picture").textContent;
  }

  get waiting() {
    return !this.answer && !this.error;
  }

  get chosen() {
    return !this.part(".choose").hidden && this.part(".choose input").checked;
  }

  wait() {
    this.#reset("waiting", "Waiting…");
  }

  begin(model) {
    this.asked = model;
    this.#reset("waiting", "Classifying…");
  }

  postpone() {
    if (!this.answer) this.wait();
  }

  /** With an answer, only the picture can have failed. */
  fail(message) {
    if (this.answer) this.part(".no-picture").textContent = `No preview. ${message}`;
    else {
      this.#reset("failed", "No answer", message);
      this.error = message;
    }
    this.part(".retry").hidden = false;
  }

  /** Forgets what has failed, and keeps an answer. */
  renew() {
    this.failures = 0;
    if (this.error) this.wait();
    this.part(".no-picture").textContent = "";
    this.part(".retry").hidden = true;
  }

  show(answer, curl, canCompare) {
    if (answer.unknown) this.#reset("unknown", "Unknown", "This looks like none of the model's classes. The nearest:");
    else this.#reset("known", answer.predictions[0].label);
    this.answer = answer;
    this.part("code").textContent = curl;
    this.part(".curl").hidden = false;
    this.part(".choose").hidden = !canCompare;
    this.part("ol").append(...answer.predictions.map(predictionRow));

    this.part("figure").style.setProperty("--ratio", answer.size[0] / answer.size[1]);
    if (answer.heatmap) this.part(".overlays").append(placed(heatCanvas(answer.heatmap.grid), answer.heatmap.box, answer.size));
    this.part(".overlays").append(...answer.regions.map((region) => regionBox(region, answer.size)));
    this.#selection?.offer(answer.size);
  }

  #reset(state, title, note = "") {
    this.answer = this.error = null;
    this.element.className = state;
    if (state !== "waiting") this.element.style.minHeight = "";
    setLabel(this.part("h3 bdi"), title);
    this.part(".no-picture").textContent = "";
    this.part(".note").textContent = note;
    this.part(".curl").textContent = "Copy curl";
    this.part("ol").replaceChildren();
    this.part(".overlays").replaceChildren();
    for (const selector of [".curl", ".choose", ".retry", "code"]) this.part(selector).hidden = true;
  }

  async #copyCurl() {
    const code = this.part("code");
    code.hidden = false;
    getSelection().selectAllChildren(code);
    // Over plain HTTP to another machine, a page has no `navigator.clipboard`.
    const copied = await (navigator.clipboard?.writeText(code.textContent).then(() => true, () => false) ?? document.execCommand("copy"));
    this.part(".curl").textContent = copied ? "Copied" : "Selected";
  }
}

function predictionRow({ label, probability }) {
  const row = clone("prediction");
  setLabel(row.querySelector("bdi"), label);
  row.querySelector("span").textContent = percent(probability);
  row.querySelector("i").style.width = `${100 * probability}%`;
  return row;
}

function regionBox({ name, box }, size) {
  const element = document.createElement("div");
  element.className = "region";
  element.appendChild(document.createElement("bdi")).textContent = name;
  if (name === "zoom") {
    // Inside a small zoom, the name would hide the subject.
    const [above, below] = [box[1] / size[1], 1 - box[3] / size[1]];
    element.classList.add("zoom", above > 0.2 ? "named-above" : below > 0.2 ? "named-below" : "named-inside");
  }
  return placed(element, box, size);
}

/** The values are enlarged first and coloured after, so that the colours keep their order. */
function heatCanvas(grid) {
  const cells = new OffscreenCanvas(grid[0].length, grid.length);
  const greys = grid.flat().flatMap((value) => [255 * value, 0, 0, 255]);
  cells.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(greys), cells.width), 0, 0);

  const canvas = document.createElement("canvas");
  canvas.width = canvas.height = HEAT_SIDE;
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.imageSmoothingQuality = "high";
  context.drawImage(cells, 0, 0, HEAT_SIDE, HEAT_SIDE);
  const image = context.getImageData(0, 0, HEAT_SIDE, HEAT_SIDE);
  for (let at = 0; at < image.data.length; at += 4) {
    const place = (image.data[at] / 256) * (HEAT.length - 1);
    const [low, high] = HEAT.slice(Math.floor(place));
    image.data.set(low.map((value, channel) => value + (place % 1) * (high[channel] - value)), at);
  }
  context.putImageData(image, 0, 0);
  return canvas;
}
