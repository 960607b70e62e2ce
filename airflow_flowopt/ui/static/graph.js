// One drawing of a plan: it pans, zooms, and lets mouse or keyboard select a step.

const ZOOMS = { least: 0.03, legible: 0.66, readable: 0.8, most: 1.5, step: 1.3 };
const WIDEST_ARROW = 9;
const FONTS = { name: "600 12.5px", line: "11px", mark: "600 10px", frame: "600 11px" };
let graphsMade = 0;

const ruler = document.createElement("canvas").getContext("2d");

function widthOf(text, font) {
  ruler.font = `${font} Inter, system-ui, sans-serif`;
  return ruler.measureText(text).width;
}

function fitted(text, font, room) {
  let shown = clipped(text, 80);
  while (shown.length > 2 && widthOf(shown, font) > room) shown = clipped(shown, shown.length - 1);
  return shown;
}

class GraphView {
  // `look(box)` gives { line, mark, tone, rows }; `onselect` is given a box, or null.
  constructor(title, onselect, size = BOX) {
    Object.assign(this, { onselect, size, id: `g${graphsMade++}`, selected: [], structure: null });
    this.heading = html("h2");
    this.subtitle = html("span", { class: "quiet" });
    this.overview = html("div", { class: "overview", "aria-hidden": "true" });
    this.scroller = html("div", {
      class: "scroller",
      tabindex: 0,
      role: "listbox",
      onkeydown: (event) => this.pressed(event),
      onpointermove: (event) => event.buttons === 1 && this.dragged(event),
    });
    const zoom = (text, label, action) =>
      button(text, action, { "aria-label": label, title: label });
    const tools = html(
      "span",
      { class: "tools" },
      zoom("−", "Zoom out", () => this.zoom(this.scale / ZOOMS.step)),
      zoom("+", "Zoom in", () => this.zoom(this.scale * ZOOMS.step)),
      zoom("Fit", "Show the whole graph", () => this.zoom(this.fitting())),
    );
    this.element = html(
      "section",
      { class: "graph" },
      html("header", null, html("div", null, this.heading, this.subtitle), tools),
      html("div", { class: "canvas" }, this.scroller, this.overview),
    );
    this.entitle(title);
  }

  entitle(title, subtitle = "") {
    this.heading.textContent = title;
    this.subtitle.textContent = subtitle;
    this.element.setAttribute("aria-label", title);
    this.scroller.setAttribute("aria-label", `${title}: arrow keys select a step`);
  }

  draw({ boxes, arrows }, look, mostRows = 0) {
    const structure = JSON.stringify([boxes.map((box) => [box.id, box.task]), arrows]);
    const isNew = structure !== this.structure;
    if (isNew) this.layout = laidOut(boxes, arrows, this.size);
    Object.assign(this, { structure, boxes });
    const { width, height, paths, frames } = this.layout;
    const looks = new Map(boxes.map((box) => [box.id, { box, ...look(box) }]));
    this.nodes = new Map(boxes.map((box, at) => [box, this.node(box, looks.get(box.id), at)]));
    const lines = arrows.map((arrow, index) =>
      this.arrow(arrow, paths[index], looks.get(arrow.source), looks.get(arrow.target), mostRows),
    );
    const { scrollLeft, scrollTop } = this.scroller;
    this.picture = svg(
      "svg",
      { viewBox: `0 0 ${width} ${height}`, role: "presentation" },
      frames.map((frame) => svg("rect", { class: "frame", rx: 8, ...frame.outline })),
      lines,
      frames.map((frame) => this.frameTitle(frame)),
      [...this.nodes.values()],
    );
    fill(this.scroller, this.picture);
    // A small plan leaves room for what is below it.
    const stage = this.element.parentElement.style;
    const needed = Math.max(height + 56, parseFloat(stage.getPropertyValue("--needed")) || 0);
    stage.setProperty("--needed", `${needed}px`);
    this.resize(isNew ? this.firstScale() : this.scale);
    if (isNew && boxes.length) this.reveal(boxes[0]);
    else this.scroller.scrollTo(scrollLeft, scrollTop);
    this.drawOverview([...looks.values()]);
  }

  node(box, { line, mark, tone = mark }, index) {
    const { width, height } = this.size;
    const { x, y } = this.layout.places.get(box.id);
    const markWidth = mark ? widthOf(mark, FONTS.mark) + 14 : 0;
    return svg(
      "g",
      {
        id: `${this.id}-${index}`,
        class: `box ${classOf(tone ?? "plain")}`,
        role: "option",
        "aria-selected": "false",
        "aria-label": [box.label, mark, line].filter(Boolean).join(", "),
        "data-label": box.label,
        transform: `translate(${x - width / 2},${y - height / 2})`,
        onclick: () => this.onselect(box),
      },
      svg("title", null, box.label),
      svg("rect", { class: "body", width, height, rx: 6 }),
      box.engine &&
        svg("rect", {
          class: `engine ${classOf(box.engine)}`,
          x: 5,
          y: 6,
          width: 4,
          height: height - 12,
          rx: 2,
        }),
      svg("text", { class: "name", x: 15, y: 18 }, fitted(box.label, FONTS.name, width - 22)),
      line && svg("text", { class: "line", x: 15, y: 33 }, fitted(line, FONTS.line, width - 20)),
      mark && [
        svg("rect", {
          class: "mark",
          x: width - markWidth - 6,
          y: -8,
          width: markWidth,
          height: 15,
          rx: 7.5,
        }),
        svg("text", { class: "mark-text", x: width - markWidth / 2 - 6, y: 3 }, mark),
      ],
    );
  }

  arrow(arrow, { path, end }, source, target, mostRows) {
    const rows = arrow.carries_rows ? source.rows : null;
    const thickness =
      1.25 + (rows && mostRows ? (WIDEST_ARROW - 1.25) * Math.sqrt(rows / mostRows) : 0);
    const isMove = arrow.carries_rows && source.box.engine !== target.box.engine;
    const half = thickness / 2 + 3;
    const between = isMove ? `, moved from ${source.box.engine} to ${target.box.engine}` : "";
    return svg(
      "g",
      { class: `arrow ${arrow.carries_rows ? "" : "waits"} ${isMove ? "move" : ""}` },
      svg("title", null, rows == null ? "comes first" : `${about(rows)} rows${between}`),
      svg("path", { class: "shaft", d: path, "stroke-width": thickness.toFixed(2) }),
      svg("path", { class: "head", d: `M${end.x - half},${end.y - 1}h${2 * half}l${-half},6z` }),
    );
  }

  frameTitle({ task, outline: { x, y, width }, start }) {
    const title = fitted(`task ${task}`, FONTS.frame, x + width - start - 14);
    const tab = { x: start, y: y - 1, width: widthOf(title, FONTS.frame) + 12, height: 15, rx: 3 };
    return svg(
      "g",
      { class: "frame-title" },
      svg("rect", tab),
      svg("text", { x: start + 6, y: y + 10 }, title),
    );
  }

  // In a tall graph, a strip beside it shows where the marked steps are.
  drawOverview(looks) {
    const isTall = this.layout.height * this.scale > 1.5 * this.scroller.clientHeight;
    const ticks = (isTall ? looks : [])
      .filter((look) => look.mark)
      .map(({ box, mark, tone = mark }) => {
        const onclick = () => this.onselect(box);
        const tick = html("i", { class: classOf(tone), title: `${box.label}: ${mark}`, onclick });
        tick.style.top = `${(100 * this.layout.places.get(box.id).y) / this.layout.height}%`;
        return tick;
      });
    fill(this.overview, ticks);
  }

  fitting() {
    const { clientWidth, clientHeight } = this.scroller;
    return Math.min(clientWidth / this.layout.width, (clientHeight - 4) / this.layout.height, 1);
  }

  firstScale() {
    const byWidth = Math.min((this.scroller.clientWidth - 16) / this.layout.width, 1);
    if (this.fitting() >= ZOOMS.readable) return this.fitting();
    return byWidth >= ZOOMS.legible ? byWidth : ZOOMS.readable;
  }

  resize(scale) {
    this.scale = Math.max(Math.min(ZOOMS.least, this.fitting()), Math.min(ZOOMS.most, scale));
    this.picture.setAttribute("width", Math.floor(this.layout.width * this.scale));
    this.picture.setAttribute("height", Math.floor(this.layout.height * this.scale));
  }

  zoom(scale) {
    const { scrollLeft, scrollTop, clientWidth, clientHeight } = this.scroller;
    const before = this.scale;
    this.resize(scale);
    const kept = (start, length) => ((start + length / 2) * this.scale) / before - length / 2;
    this.scroller.scrollTo(kept(scrollLeft, clientWidth), kept(scrollTop, clientHeight));
    if (this.selected.length) this.reveal(this.selected[0]);
  }

  // Highlights the boxes of a label, or failing that those of its step.
  select(target, reveals = true) {
    const own = (key) => (target ? this.boxes.filter((box) => box[key] === target[key]) : []);
    this.selected = own("label").length ? own("label") : own("step");
    this.current = this.selected.find((box) => box.id === target.id) ?? this.selected[0];
    for (const [box, node] of this.nodes)
      node.setAttribute("aria-selected", this.selected.includes(box));
    this.scroller.setAttribute("aria-activedescendant", this.nodes.get(this.current)?.id ?? "");
    if (this.current && reveals) this.reveal(this.current);
  }

  reveal(box) {
    const [view, node] = [this.scroller, this.nodes.get(box)].map((e) => e.getBoundingClientRect());
    const shift = (start, end, length) =>
      node[start] < view[start] || node[end] > view[end] - 14
        ? node[start] - view[start] - (view[length] - node[length]) / 2
        : 0;
    this.scroller.scrollBy(shift("left", "right", "width"), shift("top", "bottom", "height"));
  }

  dragged(event) {
    if (event.pointerType === "mouse") this.scroller.scrollBy(-event.movementX, -event.movementY);
  }

  pressed(event) {
    const [at, last] = [this.boxes.indexOf(this.current), this.boxes.length - 1];
    const go = (index) => () => this.onselect(this.boxes[Math.max(0, Math.min(last, index))]);
    const action = {
      ArrowDown: go(at + 1),
      ArrowRight: go(at + 1),
      ArrowUp: go(at - 1),
      ArrowLeft: go(at - 1),
      PageDown: go(at + 10),
      PageUp: go(at - 10),
      Home: go(0),
      End: go(last),
      "+": () => this.zoom(this.scale * ZOOMS.step),
      "-": () => this.zoom(this.scale / ZOOMS.step),
      0: () => this.zoom(this.fitting()),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }
}
