// Draws the kernel graph, and pans and zooms it.

/** Below this scale, text cannot be read. */
const READABLE = 0.6;

class Graph {
  constructor(onSelect) {
    this.onSelect = onSelect;
    this.element = byId("graph");
    this.camera = { x: 0, y: 0, scale: 1 };
    this.listen();
  }

  show(plan) {
    Object.assign(this, { plan, selected: null, found: null });
    this.draw();
    this.fit(READABLE);
  }

  draw() {
    const { root } = this.plan;
    this.cards = new Map();
    this.overlay = svg("g", {});
    replace(byId("scene"), root.children.length > 0 && this.group(layOut(root), 0, 0), this.overlay);
    this.mark(this.selected, this.found);
  }

  /** Items get `left` and `top`, their place in the whole scene. */
  group(group, left, top) {
    Object.assign(group, { left, top });
    const { width, height } = group;
    const heading = group.parent && [
      svg(
        "g",
        { class: "heading", onclick: () => this.toggle(group) },
        svg("title", {}, `${group.title}\nClick to fold`),
        svg("rect", { width, height: HEADING }),
        this.label(`▾ ${group.title}`, "title", PADDING, 19, width - 90),
        svg("text", { class: "note end", x: width - PADDING, y: 19 }, this.cost(group)),
      ),
      svg("rect", { class: "frame", width, height, rx: 10 }),
    ];
    const children = group.children.map((child) => {
      const place = { left: left + child.x, top: top + child.y };
      Object.assign(child, place);
      const drawn = child.open ? this.group(child, place.left, place.top) : this.card(child);
      drawn.setAttribute("transform", `translate(${child.x} ${child.y})`);
      return drawn;
    });
    return svg("g", {}, heading, group.edges.map((e) => edge(e, e.far ? "far" : "")), children);
  }

  card(item) {
    const { width, height } = CARD;
    const face = (shift) => svg("rect", { class: "face", x: shift, y: shift, width, height, rx: 6 });
    const folded = Boolean(item.children);
    const title = folded ? `▸ ${item.title}` : item.name;
    const note = folded
      ? `${item.kind} · ${counted(item.kernels.length, "kernel")}`
      : `${shortName(item)} · ${item.nodes[item.outputs[0].node].shape.join("×") || "scalar"}`;
    const cost = this.cost(item);
    const card = svg(
      "g",
      {
        class: folded ? "card folded" : "card kernel",
        onclick: () => (folded ? this.toggle(item) : this.onSelect(item)),
      },
      svg("title", {}, folded ? `${item.title}\nClick to unfold` : `${item.name}\n${item.path}`),
      item.repeats > 0 && [face(6), face(3)],
      face(0),
      this.stripe(item),
      this.label(title, "title", 14, 19, width - 28 - cost.length * 6),
      svg("text", { class: "note end", x: width - 8, y: 19 }, cost),
      this.label(note, "note", 14, 36, width - 22),
    );
    this.cards.set(item, card);
    return card;
  }

  /** The colour of each kind of kernel, in proportion to its time or its bytes. */
  stripe(item) {
    const weigh = (kernels) => sum(kernels, (kernel) => this.plan.weight(kernel) || 1e-12);
    const total = weigh(item.kernels);
    let y = 5;
    return [...groupBy(item.kernels, (kernel) => kernel.kind)].map(([kind, kernels]) => {
      const height = ((CARD.height - 10) * weigh(kernels)) / total;
      y += height;
      return svg("rect", { class: `paint ${kind}`, x: 4, y: y - height, width: 4, height });
    });
  }

  label(text, kind, x, y, room) {
    const ruler = (this.ruler ??= document.createElement("canvas").getContext("2d"));
    this.family ??= getComputedStyle(document.body).fontFamily;
    ruler.font = `${kind === "title" ? "600 13px" : "11px"} ${this.family}`;
    let length = Math.min(text.length, 160);
    while (length > 1 && ruler.measureText(clipped(text, length)).width > room) length--;
    return svg("text", { class: kind, x, y }, clipped(text, length));
  }

  cost(item) {
    return (this.plan.timed ? duration : bytes)(sum(item.kernels, this.plan.weight));
  }

  /** Folds or unfolds a group, which stays where it is on the screen. */
  toggle(group) {
    const { left, top } = group;
    group.open = !group.open;
    this.draw();
    const { x, y, scale } = this.camera;
    this.move(x + (left - group.left) * scale, y + (top - group.top) * scale, scale);
  }

  /** Outlines the selected kernel and those that were found, and draws the former's own edges. */
  mark(selected, found) {
    Object.assign(this, { selected, found });
    const home = selected && cardOf(selected);
    const hits = new Set(found?.map(cardOf));
    this.element.classList.toggle("searching", Boolean(found));
    for (const [item, card] of this.cards) {
      card.classList.toggle("selected", item === home);
      card.classList.toggle("found", hits.has(item) && item !== home);
    }
    const neighbours = (kernels) => [...new Set(kernels.map(cardOf))].filter((n) => n !== home);
    replace(
      this.overlay,
      selected && neighbours(selected.producers).map((other) => direct(other, home)),
      selected && neighbours(selected.consumers).map((other) => direct(home, other)),
    );
  }

  /** Unfolds the groups around a kernel, and brings it into view. */
  reveal(kernel) {
    if (cardOf(kernel) !== kernel) {
      for (const group of ancestors(kernel)) group.open = true;
      this.draw();
    }
    const { width, height } = this.element.getBoundingClientRect();
    let { x, y, scale } = this.camera;
    const [left, top] = [x + kernel.left * scale, y + kernel.top * scale];
    const inside =
      Math.min(left, top, width - left - CARD.width * scale, height - top - CARD.height * scale) > 0;
    if (inside && scale >= READABLE) return;
    scale = Math.max(scale, 0.9);
    x = width / 2 - (kernel.left + CARD.width / 2) * scale;
    this.move(x, height / 2 - (kernel.top + CARD.height / 2) * scale, scale);
  }

  /** Shows the whole graph, or its top where that would take less than the `smallest` scale. */
  fit(smallest = 0) {
    const { width = 1, height = 1 } = this.plan.root;
    const box = this.element.getBoundingClientRect();
    const [across, down] = [box.width - 16, box.height - 36];
    const scale = Math.max(Math.min(across / width, down / height, 1.25), smallest, 1e-4);
    const [x, y] = [(across - width * scale) / 2, (down - height * scale) / 2];
    this.move(8 + Math.max(x, 0), 8 + Math.max(y, 0), scale);
  }

  move(x, y, scale) {
    this.camera = { x, y, scale };
    byId("scene").setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
  }

  listen() {
    const { element } = this;
    let grip = null;
    let dragged = false;
    element.addEventListener("pointerdown", (event) => {
      grip = { x: event.clientX, y: event.clientY, camera: this.camera };
      dragged = false;
    });
    addEventListener("pointermove", (event) => {
      if (!grip || !event.buttons) return void (grip = null);
      const [across, down] = [event.clientX - grip.x, event.clientY - grip.y];
      dragged ||= Math.hypot(across, down) > 4;
      if (dragged) this.move(grip.camera.x + across, grip.camera.y + down, grip.camera.scale);
    });
    const click = (event) => {
      if (dragged) event.stopPropagation();
      else if (event.target === element) this.onSelect(null);
    };
    element.addEventListener("click", click, { capture: true });
    const zoom = (event) => {
      event.preventDefault();
      const { x, y, scale } = this.camera;
      const box = element.getBoundingClientRect();
      const [left, top] = [event.clientX - box.left, event.clientY - box.top];
      const distance = event.deltaY * (event.deltaMode ? 30 : event.ctrlKey ? 5 : 1);
      const factor = Math.min(Math.exp(-distance / 500), 4 / scale);
      this.move(left + (x - left) * factor, top + (y - top) * factor, scale * factor);
    };
    element.addEventListener("wheel", zoom, { passive: false });
  }
}

/** The end of a kernel's module path, or its line. */
const shortName = (kernel) =>
  kernel.module.slice(-2).map(([name]) => name).join(".") || kernel.place || `#${kernel.number}`;

/** A smooth line through points, which leaves and meets each in the direction of the layout. */
function edge({ points, sideways }, kind) {
  let path = `M${points[0]}`;
  for (let at = 1; at < points.length; at++) {
    const [[x0, y0], [x1, y1]] = [points[at - 1], points[at]];
    const [x, y] = [(x0 + x1) / 2, (y0 + y1) / 2];
    path += sideways ? `C${x},${y0} ${x},${y1} ${x1},${y1}` : `C${x0},${y} ${x1},${y} ${x1},${y1}`;
  }
  const [first, last] = [points[0], points.at(-1)];
  const axis = sideways ? 0 : 1;
  const angle = (sideways ? 0 : 90) + (last[axis] < first[axis] ? 180 : 0);
  const transform = `translate(${last}) rotate(${angle})`;
  return [
    svg("path", { class: `edge ${kind}`, d: path }),
    svg("path", { class: `tip ${kind}`, d: "M0,0 L-6,-3.5 L-6,3.5 Z", transform }),
  ];
}

/** An edge from one card to another, whatever groups lie between. */
function direct(from, to) {
  const { width, height } = CARD;
  const sideways = Math.abs(to.left - from.left) > width + GAP.sideways;
  const ahead = sideways ? to.left > from.left : to.top > from.top;
  const port = (card, far) =>
    sideways
      ? [card.left + (far ? width : 0), card.top + height / 2]
      : [card.left + width / 2, card.top + (far ? height : 0)];
  return edge({ sideways, points: [port(from, ahead), port(to, !ahead)] }, "chosen");
}
