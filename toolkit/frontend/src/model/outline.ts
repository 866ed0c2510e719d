// The model's graph, one module to a row, with each row's history beside it.

import { button, clamp, div, fill, html, onKeys, onResize } from "../dom";
import { setAttributes, span, svg } from "../dom";
import { count } from "../format";
import { HEALTH_GLYPHS, worstHealth } from "../parts/shapes";
import type { Health, Layer, TrackKind } from "../protocol";
import { type History, KINDS, TRACK_KINDS } from "./history";
import { type Placed, STRIP_GAP, paintStrips, stripWidth } from "./strips";
import { type Row, ancestors, arrows, holdsOthers, visibleRows } from "./tree";

const INDENT = 9;
const GUTTER = 22;
const HEADING = 19;
const PADDING = 5;
const [TIGHTEST, ROOMIEST] = [25, 46];

interface Actions {
  pick(layer: string, kind?: TrackKind): void;
  /** Say what is under the pointer. */
  read(text: string): void;
}

export class Outline {
  readonly element: HTMLElement;
  private readonly boxes = div("layers");
  private readonly canvas = html("canvas", "strips");
  private readonly scroller = setAttributes(div("outline", this.boxes), {
    tabindex: 0,
    role: "tree",
    "aria-label": "Modules",
  });
  private readonly axis = div("strip-row axis");
  private readonly titles = TRACK_KINDS.map((kind) => div("heading", KINDS[kind]));
  private history?: History;
  private pinned?: number;
  private structure = "";
  /** Undefined until somebody folds or unfolds a module. */
  private chosenFolds?: Set<string>;
  private placed: Placed[] = [];
  private shapes: HTMLElement[] = [];
  private selected: string | null = null;
  private states: Record<string, Health> = {};
  /** Leaving the document resets an element's own scroll position. */
  private top = 0;

  constructor(private readonly actions: Actions) {
    const head = div("strip-row", div("heading", "Module"), ...this.titles);
    setAttributes(this.canvas, { role: "img", "aria-label": "Layers against time" });
    this.element = div("column", head, div("outline-view", this.canvas, this.scroller), this.axis);
    onResize(this.scroller, () => (this.layOut(), this.reveal(this.selected)));
    // A canvas does not follow the style sheet. Its colour's transition tells of a new theme.
    this.canvas.addEventListener("transitionend", () => this.paintStrips());
    this.scroller.addEventListener("scroll", () => {
      this.top = this.scroller.scrollTop;
      this.paintStrips();
    });
    this.scroller.addEventListener("pointermove", (event) => this.hover(event));
    this.scroller.addEventListener("pointerleave", () => actions.read(""));
    this.scroller.addEventListener("click", (event) => {
      const strip = this.stripAt(event);
      if (strip) actions.pick(strip.row.layer.name, strip.kind);
    });
    onKeys(this.scroller, {
      ArrowDown: () => this.move(1),
      ArrowUp: () => this.move(-1),
      Home: () => this.move(-Infinity),
      End: () => this.move(Infinity),
      ArrowRight: () => (this.cursor?.open ? this.move(1) : this.toggle(this.cursor)),
      ArrowLeft: () => this.leave(),
      Backspace: () => this.leave(),
      Enter: () => this.toggle(this.cursor),
    });
  }

  private get layers(): Layer[] {
    return this.history?.model.layers ?? [];
  }

  private get unfolded(): Set<string> {
    return this.chosenFolds ?? new Set(this.history?.model.unfolded);
  }

  /** `pinned` is the call on show, if it is a failure. The boxes are rebuilt only if they change. */
  show(history: History, pinned?: number): void {
    [this.history, this.pinned] = [history, pinned];
    const { first, last, model } = history;
    const ends = () => div("", span("", `call ${count(first)}`), span("", count(last)));
    const measured = TRACK_KINDS.map((kind) => model.tracks.some((track) => track[1] === kind));
    fill(this.axis, div(""), ...measured.map((any) => (any ? ends() : div(""))));
    TRACK_KINDS.forEach((kind, column) => {
      const lacking = model.calls.length && !measured[column] ? ": none measured" : "";
      this.titles[column].textContent = KINDS[kind] + lacking;
    });
    this.element.dataset.samples = String(model.calls.length);
    const structure = JSON.stringify([model.layers, model.unfolded]);
    if (structure === this.structure) return this.paintStrips();
    this.structure = structure;
    this.layOut();
  }

  paint(selected: string | null, states: Record<string, Health>): void {
    const moved = selected !== this.selected;
    [this.selected, this.states] = [selected, states];
    if (moved) this.reveal(selected);
    const names = this.layers.map(({ name }) => name);
    this.placed.forEach(({ row }, at) => {
      const health = worstHealth(names.slice(row.start, row.stop), states);
      // An unfolded module is lit only for a fault in its own ops, as its children show theirs.
      const own = states[row.layer.name] === "born" && this.bornHere(row) ? "born" : "finite";
      const look = row.open ? own : health;
      const chosen = row.layer.name === selected;
      const shape = this.shapes[at];
      setAttributes(shape, { "data-health": look, "data-look": look, "aria-selected": chosen });
      fill(shape.querySelector(".gl-sign")!, HEALTH_GLYPHS[look]);
    });
  }

  private bornHere({ start, stop }: Row): boolean {
    return !this.layers.slice(start + 1, stop).some(({ name }) => this.states[name] === "born");
  }

  /** Go back to the folds that the model opened with. */
  reset(): void {
    this.chosenFolds = undefined;
    this.layOut();
  }

  /** Unfold what hides a module, and scroll to it. */
  reveal(name: string | null): void {
    if (name === null) return;
    const hidden = ancestors(this.layers, name).filter((each) => !this.unfolded.has(each.name));
    if (hidden.length) {
      this.chosenFolds = new Set([...this.unfolded, ...hidden.map((each) => each.name)]);
      this.layOut();
    }
    const place = this.placed.find(({ row }) => row.layer.name === name);
    const room = this.scroller.clientHeight;
    if (!place || !room) return;
    const near = clamp(this.top, place.top + place.height + PADDING - room, place.top - PADDING);
    const far = Math.abs(near - this.top) > 2 * ROOMIEST;
    this.scrollTo(far ? place.top - room / 2 : near);
  }

  private scrollTo(top: number): void {
    this.scroller.scrollTop = top;
    this.top = this.scroller.scrollTop;
    this.paintStrips();
  }

  private layOut(): void {
    const rows = visibleRows(this.layers, this.unfolded);
    const open = rows.filter((row) => row.open).length;
    const room = this.scroller.clientHeight - open * (HEADING + PADDING) - PADDING;
    const pitch = Math.floor(clamp(room / (rows.length - open || 1), TIGHTEST, ROOMIEST));
    const gap = pitch > 32 ? 14 : 7;
    const frames: HTMLElement[] = [];
    const enclosing: Placed[] = [];
    let top = 2;
    const closeFrames = (depth: number) => {
      while (enclosing.length > depth) {
        const heading = enclosing.pop()!;
        const height = top - gap + PADDING - heading.top;
        frames.unshift(positioned(div("layer-frame"), { ...heading, height }));
        top += PADDING;
      }
    };
    this.placed = rows.map((row) => {
      closeFrames(row.layer.depth);
      const place = { row, top, height: row.open ? HEADING : pitch - gap };
      if (row.open) enclosing.push(place);
      top += row.open ? HEADING : pitch;
      return place;
    });
    closeFrames(0);
    this.shapes = this.placed.map((place) => positioned(this.box(place.row), place));
    const edges = arrows(this.layers, rows).map((ends) => edge(ends, this.placed));
    this.boxes.style.height = `${top - gap + 2}px`;
    fill(this.boxes, ...frames, svg("svg", "layer-edges", {}, ...edges), ...this.shapes);
    this.paint(this.selected, this.states);
    if (this.scroller.clientHeight) this.scrollTo(this.top);
  }

  private box(row: Row): HTMLElement {
    const { name, title, type, output, depth } = row.layer;
    const toggle = () => this.toggle(row);
    const label = `${row.open ? "Fold" : "Unfold"} ${name || type}`;
    const caret = holdsOthers(row) && button("caret", row.open ? "▾" : "▸", toggle, label);
    if (caret) caret.tabIndex = -1;
    const box = div(
      row.open ? "layer layer-heading" : holdsOthers(row) ? "layer box group" : "layer box",
      caret,
      span("sign"),
      title && html("b", "", title),
      span("layer-type", type),
      span("layer-output", !row.open && output),
    );
    box.addEventListener("click", (event) => {
      this.scroller.focus({ preventScroll: true });
      if (event.target !== caret) this.actions.pick(name);
    });
    box.addEventListener("dblclick", (event) => event.target !== caret && toggle());
    return setAttributes(box, {
      role: "treeitem",
      title: [name, type, output].filter(Boolean).join("\n"),
      "aria-level": depth + 1,
      "aria-expanded": holdsOthers(row) ? row.open : null,
      "data-node": row.start,
      "data-layer": name,
    });
  }

  private toggle(row?: Row): void {
    if (!row || !holdsOthers(row)) return;
    this.chosenFolds = this.unfolded;
    if (!this.chosenFolds.delete(row.layer.name)) this.chosenFolds.add(row.layer.name);
    this.layOut();
    if (this.selected !== null && !this.cursor) this.actions.pick(row.layer.name);
  }

  private get cursor(): Row | undefined {
    return this.placed.find(({ row }) => row.layer.name === this.selected)?.row;
  }

  private move(by: number): void {
    const from = this.placed.findIndex(({ row }) => row === this.cursor);
    const to = this.placed[clamp(from + by, 0, this.placed.length - 1)];
    if (to) this.actions.pick(to.row.layer.name);
  }

  /** Fold the selected module or, if it is folded, go to the one that holds it. */
  private leave(): void {
    const { cursor } = this;
    if (cursor?.open) return this.toggle(cursor);
    const [parent] = cursor ? ancestors(this.layers, cursor.layer.name) : [];
    if (parent) this.actions.pick(parent.name);
  }

  private paintStrips(): void {
    if (!this.history || !this.canvas.clientWidth) return;
    const shifted = this.placed.map((place) => ({ ...place, top: place.top - this.top }));
    const inView = shifted.filter(({ top }) => top > -ROOMIEST && top < this.canvas.clientHeight);
    paintStrips(this.canvas, this.history, inView, this.pinned);
  }

  private stripAt({ clientX, clientY }: MouseEvent) {
    const { left, top, width } = this.canvas.getBoundingClientRect();
    const [x, y] = [clientX - left, clientY - top + this.top];
    const pitch = stripWidth(width) + STRIP_GAP;
    const kind = TRACK_KINDS[Math.floor(x / pitch)];
    const row = this.placed.find((each) => y > each.top - 4 && y < each.top + each.height + 4)?.row;
    return kind && row && !row.open && { row, kind, across: (x % pitch) / stripWidth(width) };
  }

  private hover(event: PointerEvent): void {
    const strip = this.stripAt(event);
    const { history } = this;
    const samples = (strip && history?.samples(strip.row, strip.kind)) || [];
    const reached = ({ call }: { call: number }) => strip && history!.place(call) >= strip.across;
    const sample = samples.find(reached) ?? samples.at(-1);
    this.scroller.toggleAttribute("data-pointing", sample !== undefined);
    const where = sample && `${sample.layer || "the model"} · call ${count(sample.call)}`;
    this.actions.read(sample ? `${where} · ${history!.describe(sample)}` : "");
  }
}

const leftOf = ({ row }: Placed) => GUTTER + INDENT * row.layer.depth;

function positioned(element: HTMLElement, place: Placed): HTMLElement {
  const right = STRIP_GAP + (INDENT / 2) * place.row.layer.depth;
  const sides = {
    left: leftOf(place),
    right,
    top: place.top,
    height: place.height,
    "--height": place.height,
  };
  for (const [side, pixels] of Object.entries(sides))
    element.style.setProperty(side, `${pixels}px`);
  return element;
}

/** Straight down to the next box, and otherwise round by the left. */
function edge([from, to]: [number, number], placed: Placed[]): SVGElement {
  const [source, target] = [placed[from], placed[to]];
  const shape = (d: string, points: string) =>
    svg("g", "edge", {}, svg("path", "", { d }), svg("polygon", "", { points }));
  if (to === from + 1) {
    const [x, y] = [Math.max(leftOf(source), leftOf(target)) + 14, target.top - 1];
    const head = `${x},${y} ${x - 2.5},${y - 3} ${x + 2.5},${y - 3}`;
    return shape(`M${x},${source.top + source.height}V${y}`, head);
  }
  const [x, y] = [leftOf(source), source.top + source.height - 4];
  const [u, v] = [leftOf(target) - 1, target.top + target.height / 2];
  const bulge = Math.min(x, u) - Math.min(GUTTER + 4, 12 + 2 * (to - from));
  const head = `${u},${v} ${u - 4},${v - 2.5} ${u - 4},${v + 2.5}`;
  return shape(`M${x},${y}C${bulge},${y} ${bulge},${v} ${u - 4},${v}`, head);
}
