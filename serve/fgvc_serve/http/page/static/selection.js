// The part of a card's photo that the user names, by dragging on it or by typing its edges.

// In the screen's pixels. Anything narrower is a click or a slip.
const LEAST_DRAG = 8;

/** Lays an element over a box of a photo that has this size. */
export function placed(element, [x1, y1, x2, y2], [width, height]) {
  const shares = { left: x1 / width, top: y1 / height, width: (x2 - x1) / width, height: (y2 - y1) / height };
  for (const [side, share] of Object.entries(shares)) element.style[side] = `${100 * share}%`;
  return element;
}

const between = ([x1, y1], [x2, y2]) => [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)];

export class PartSelection {
  box = null; // x1, y1, x2, y2 in pixels of the upright upload, or null for all of it
  #size = null; // the upload's, of which the preview is a shrunk copy
  #drag = null;
  #part;
  #fields;
  #onchange;

  /** `part` finds an element of the card. */
  constructor(part, onchange) {
    [this.#part, this.#onchange] = [part, onchange];
    this.#fields = [...part("form").querySelectorAll("input")];
    const figure = part("figure");
    figure.onpointerdown = (event) => {
      if (!this.#size || event.button || !event.isPrimary) return;
      figure.setPointerCapture(event.pointerId);
      this.#drag = { pointer: event.pointerId, start: this.#pointOf(event) };
    };
    figure.onpointermove = (event) => {
      if (event.pointerId === this.#drag?.pointer) this.#outline(this.#dragged(event) ?? this.box);
    };
    // The browser cancels a touch that it takes for scrolling.
    figure.onpointerup = figure.onpointercancel = (event) => {
      if (event.pointerId !== this.#drag?.pointer) return;
      const box = event.type === "pointerup" && this.#dragged(event);
      this.#drag = null;
      if (!box) return this.#show();
      part("details").open = false; // so that a finger scrolls again
      this.#choose(box);
    };
    part("details").ontoggle = () => this.#show();
    part("form").oninput = () => this.#outline(this.#typed());
    part("form").onsubmit = (event) => {
      event.preventDefault();
      this.#choose(this.#typed());
    };
    part(".whole").onclick = () => {
      part("summary").focus({ preventScroll: true });
      this.#choose(null);
    };
  }

  /** Only an answer tells the upload's size. */
  offer(size) {
    if (this.#size) return;
    this.#size = size;
    this.#fields.forEach((field, index) => (field.max = size[index % 2]));
    this.#part(".select").hidden = false;
    this.#show();
  }

  #choose(box) {
    this.box = box;
    this.#show();
    this.#onchange();
  }

  #show() {
    (this.box ?? [0, 0, ...this.#size]).forEach((edge, index) => (this.#fields[index].value = edge));
    this.#part(".whole").hidden = !this.box;
    this.#outline(this.box);
  }

  #outline(box) {
    this.#part(".selection").hidden = !box;
    if (box) placed(this.#part(".selection"), box, this.#size);
  }

  #typed() {
    const edges = this.#fields.map((field) => Number(field.value));
    return between(edges.slice(0, 2), edges.slice(2));
  }

  /** Null while it is too small to be meant. */
  #dragged(event) {
    const box = between(this.#drag.start, this.#pointOf(event));
    const scale = this.#part("figure").clientWidth / this.#size[0];
    return scale * Math.min(box[2] - box[0], box[3] - box[1]) < LEAST_DRAG ? null : box.map(Math.round);
  }

  /** In the upload's pixels. A pointer that has left the photo stays at its edge. */
  #pointOf({ clientX, clientY }) {
    const { left, top, width, height } = this.#part("figure").getBoundingClientRect();
    return [(clientX - left) / width, (clientY - top) / height].map((share, axis) => Math.min(Math.max(share, 0), 1) * this.#size[axis]);
  }
}
