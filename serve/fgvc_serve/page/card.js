// One photo with its answer. Labels and names are only ever set as text.

// From faint purple to bright yellow: red, green, blue and opacity.
const HEAT = [[70, 0, 160, 0], [170, 35, 150, 25], [230, 100, 90, 95], [252, 175, 50, 150], [250, 250, 60, 185]];
const HEAT_SIDE = 128;

const clone = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);
const percent = (share) => (share > 0.999 ? "> 99.9 %" : share < 0.001 ? "< 0.1 %" : `${(100 * share).toFixed(1)} %`);

export class Card {
  constructor(file) {
    this.file = file;
    this.element = clone("card");
    this.part = (selector) => this.element.querySelector(selector);
    this.part(".name").textContent = this.part(".name").title = file.name;
    this.part("img").alt = file.name;
    this.part(".choose input").setAttribute("aria-label", `Compare ${file.name}`);
    this.part(".curl").addEventListener("click", () => this.#copyCurl());
    this.wait();
  }

  get picture() {
    return this.part("img").getAttribute("src");
  }

  set picture(url) {
    this.part("img").src = url;
  }

  get chosen() {
    return this.part(".choose input").checked;
  }

  wait() {
    this.#reset("waiting", "Classifying…");
  }

  fail(message) {
    this.#reset("failed", "No answer", message);
    this.error = message;
  }

  show(answer, curl, canCompare) {
    if (answer.unknown) this.#reset("unknown", "Unknown", "This looks like none of the model's classes. The nearest:");
    else this.#reset("known", answer.predictions[0].label);
    this.answer = answer;
    this.part("code").textContent = curl;
    this.part(".curl").hidden = false;
    this.part(".choose").hidden = !canCompare;
    this.part("ol").append(...answer.predictions.map(predictionRow));

    const figure = this.part("figure");
    figure.style.setProperty("--ratio", answer.size[0] / answer.size[1]);
    if (answer.heatmap) figure.append(placed(heatCanvas(answer.heatmap.grid), answer.heatmap.box, answer.size));
    for (const region of answer.regions) figure.append(placed(regionBox(region.name), region.box, answer.size));
  }

  #reset(state, title, note = "") {
    this.answer = this.error = null;
    this.element.className = state;
    this.part("h3 bdi").textContent = title;
    this.part(".note").textContent = note;
    this.part(".curl").textContent = "Copy curl";
    this.part("ol").replaceChildren();
    this.part("figure").replaceChildren(this.part("img"));
    for (const selector of [".curl", ".choose", "code"]) this.part(selector).hidden = true;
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
  row.querySelector("bdi").textContent = label;
  row.querySelector("span").textContent = percent(probability);
  row.querySelector("i").style.width = `${100 * probability}%`;
  return row;
}

function placed(element, [x1, y1, x2, y2], [width, height]) {
  const shares = { left: x1 / width, top: y1 / height, width: (x2 - x1) / width, height: (y2 - y1) / height };
  for (const [side, share] of Object.entries(shares)) element.style[side] = `${100 * share}%`;
  return element;
}

function regionBox(name) {
  const box = document.createElement("div");
  box.className = "region";
  box.appendChild(document.createElement("bdi")).textContent = name;
  return box;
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
