// Draws blocks as squares, in reading order, as large as the canvas allows. Thousands of rectangles would be
// too slow for a frame, so it scales up an image with one pixel for each block and cuts the gaps out of that.
import { ALWAYS, UNWRITTEN } from "./reading.js";

const MAX_CELL_PX = 44;
const FAINTEST = 0.08; // So that a block which one head chose still shows.

// The style sheet writes these colours as #rrggbb.
const channelsOf = (colour) => [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));

function imageOf(weights, nColumns, style) {
  const colour = (name) => channelsOf(style.getPropertyValue(name).trim());
  const [skipped, chosen, always] = ["--skipped", "--chosen", "--always"].map(colour);
  const image = new ImageData(nColumns, Math.ceil(weights.length / nColumns));
  const { data } = image;
  let most = 1;
  for (const weight of weights) if (weight > most && weight !== ALWAYS) most = weight;
  for (let block = 0; block < weights.length; block++) {
    const weight = weights[block];
    const lit = weight === ALWAYS ? always : chosen;
    const share = weight > 0 ? FAINTEST + (1 - FAINTEST) * Math.sqrt(Math.min(weight / most, 1)) : 0;
    for (let i = 0; i < 3; i++) data[4 * block + i] = skipped[i] + share * (lit[i] - skipped[i]);
    data[4 * block + 3] = weight === UNWRITTEN ? 0 : 255;
  }
  return image;
}

export class Grid {
  #canvas;
  #pixels = document.createElement("canvas");
  #nBlocks = 0;
  #cell = 1; // In the canvas's own pixels.
  nColumns = 1;

  constructor(canvas) {
    this.#canvas = canvas;
  }

  // The block under a pointer event, or null.
  blockAt({ offsetX, offsetY }) {
    const [column, row] = [offsetX, offsetY].map((px) => Math.floor((px * devicePixelRatio) / this.#cell));
    const block = row * this.nColumns + column;
    return column >= 0 && column < this.nColumns && row >= 0 && block < this.#nBlocks ? block : null;
  }

  // Also clears the canvas.
  #layOut(nBlocks) {
    const width = (this.#canvas.width = Math.round(this.#canvas.clientWidth * devicePixelRatio));
    const height = (this.#canvas.height = Math.round(this.#canvas.clientHeight * devicePixelRatio));
    let cell = Math.round(MAX_CELL_PX * devicePixelRatio);
    while (cell > 1 && Math.floor(width / cell) * Math.floor(height / cell) < nBlocks) cell--;
    this.#nBlocks = nBlocks;
    this.#cell = cell;
    this.nColumns = Math.max(Math.floor(width / cell), 1);
  }

  // `weights` is that of a Reading, `found` lists blocks, and `current` is one.
  draw(weights, found, current) {
    this.#layOut(weights.length);
    const style = getComputedStyle(this.#canvas);
    const image = imageOf(weights, this.nColumns, style);
    Object.assign(this.#pixels, { width: image.width, height: image.height });
    this.#pixels.getContext("2d").putImageData(image, 0, 0);

    const context = this.#canvas.getContext("2d");
    const cell = this.#cell;
    const [width, height] = [image.width * cell, image.height * cell];
    const gap = cell < 5 ? 0 : Math.ceil(cell / 12);
    const side = cell - gap;
    context.imageSmoothingEnabled = false;
    context.drawImage(this.#pixels, 0, 0, width, height);
    for (let x = side; gap > 0 && x < width; x += cell) context.clearRect(x, 0, gap, height);
    for (let y = side; gap > 0 && y < height; y += cell) context.clearRect(0, y, width, gap);

    // A small square is ringed from outside, which leaves its colour to be seen.
    context.lineWidth = 2 * devicePixelRatio;
    const inset = (side > 6 * context.lineWidth ? 0.5 : -0.5) * context.lineWidth;
    const ring = (block) => {
      const [x, y] = [block % this.nColumns, Math.floor(block / this.nColumns)].map((i) => i * cell + inset);
      context.strokeRect(x, y, side - 2 * inset, side - 2 * inset);
    };
    context.strokeStyle = style.getPropertyValue("--text");
    ring(current);
    context.strokeStyle = style.getPropertyValue("--found");
    found.forEach(ring);
  }
}
