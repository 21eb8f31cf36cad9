// Draws blocks as squares, in reading order, as large as the canvas allows.
import { ALWAYS } from "./reading.js";

const MAX_CELL_PX = 44;
const FAINTEST = 0.16; // So that a block which one head chose still shows.

export class Grid {
  #canvas;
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

  // `weights` is that of a Reading, `found` lists blocks, and `current` is a block or null.
  draw(weights, found, current) {
    this.#layOut(weights.length);
    const style = getComputedStyle(this.#canvas);
    const context = this.#canvas.getContext("2d");
    const cell = this.#cell;
    const side = cell < 3 ? cell : cell - Math.ceil(cell / 12);
    const x = (block) => (block % this.nColumns) * cell;
    const y = (block) => Math.floor(block / this.nColumns) * cell;

    const fill = (colour, opacityOf) => {
      context.fillStyle = style.getPropertyValue(colour);
      weights.forEach((weight, block) => {
        const opacity = opacityOf(weight);
        if (opacity === 0) return;
        context.globalAlpha = opacity;
        context.fillRect(x(block), y(block), side, side);
      });
    };
    const most = weights.reduce((max, weight) => (weight === ALWAYS ? max : Math.max(max, weight)), 1);
    fill("--skipped", () => 1);
    fill("--chosen", (weight) => (weight && weight !== ALWAYS ? FAINTEST + ((1 - FAINTEST) * weight) / most : 0));
    fill("--always", (weight) => (weight === ALWAYS ? 1 : 0));

    // A small square is ringed from outside, which leaves its colour to be seen.
    const ring = (colour, blocks, width) => {
      context.strokeStyle = style.getPropertyValue(colour);
      context.lineWidth = width;
      const inset = side > 6 * width ? width / 2 : -width / 2;
      for (const block of blocks)
        context.strokeRect(x(block) + inset, y(block) + inset, side - 2 * inset, side - 2 * inset);
    };
    context.globalAlpha = 1;
    ring("--text", current === null ? [] : [current], 2 * devicePixelRatio);
    ring("--found", found, 2 * devicePixelRatio);
  }
}
