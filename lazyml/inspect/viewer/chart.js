// Memory in use and, when profiled, time, for each kernel in running order.

class Charts {
  constructor(onSelect) {
    this.onSelect = onSelect;
  }

  show(plan) {
    const { kernels, memory } = plan;
    const layers = {
      others: () => memory.others ?? 0,
      inputs: () => layers.others() + memory.inputs,
      results: (kernel) => layers.inputs() + memory.results[kernel.number],
      temporaries: (kernel) => layers.results(kernel) + memory.temporaries[kernel.number],
      // A plan has all its memory from its start to its end.
      idle: () => peak,
    };
    const peak = Math.max(memory.peak ?? 0, most(kernels, layers.temporaries));
    const key = Object.keys(layers).map((kind) => html("span", {}, swatch(kind), kind));
    const areas = Object.entries(layers).reverse().map(([kind, of]) => bars(kernels, kind, of, peak));
    this.cursors = [];
    const charts = [this.chart(plan, "Memory", `peak ${bytes(peak)}`, key, areas, layers.temporaries, bytes)];
    if (plan.timed) {
      const longest = most(kernels, plan.weight);
      const kinds = [...groupBy(kernels, (kernel) => kernel.kind)];
      const times = kinds.map(([kind, members]) => bars(members, kind, plan.weight, longest));
      charts.push(this.chart(plan, "Time", `longest ${duration(longest)}`, [], times, plan.weight, duration));
    }
    replace(byId("charts"), kernels.length > 0 && charts);
  }

  chart({ kernels }, title, range, key, shapes, value, format) {
    const reading = html("span", {});
    const cursor = svg("rect", { class: "cursor", width: 1, height: 1, visibility: "hidden" });
    const under = (event) => {
      const box = plot.getBoundingClientRect();
      const at = Math.floor(((event.clientX - box.left) / box.width) * kernels.length);
      return kernels[Math.min(Math.max(at, 0), kernels.length - 1)];
    };
    const read = (kernel) =>
      replace(reading, kernel && `#${kernel.number} ${kernel.name}: ${format(value(kernel))}`);
    const plot = svg(
      "svg",
      {
        viewBox: `0 0 ${kernels.length} 1`,
        preserveAspectRatio: "none",
        "aria-label": `${title} for each kernel`,
        onclick: (event) => this.onSelect(under(event)),
        onpointermove: (event) => read(under(event)),
        onpointerleave: () => read(null),
      },
      shapes,
      cursor,
    );
    this.cursors.push(cursor);
    const caption = [html("b", {}, title), html("span", {}, range), key, reading];
    return [html("div", { class: "caption" }, caption), plot];
  }

  mark(kernel) {
    for (const cursor of this.cursors) {
      cursor.setAttribute("visibility", kernel ? "visible" : "hidden");
      cursor.setAttribute("x", kernel?.number ?? 0);
    }
  }
}

function bars(kernels, kind, value, top) {
  const bar = (kernel) => `M${kernel.number},1V${1 - value(kernel) / (top || 1)}h1V1Z`;
  return svg("path", { class: `paint ${kind}`, d: kernels.map(bar).join("") });
}
