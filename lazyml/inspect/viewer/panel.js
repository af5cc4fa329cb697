// The side panel: the costliest kernels, the results of a search, or all about one kernel.

const LISTED = 200;

class Panel {
  constructor(sources, onSelect) {
    Object.assign(this, { sources, onSelect });
  }

  fill(...children) {
    replace(byId("panel"), children);
    byId("panel").scrollTop = 0;
  }

  link(kernel, right, ...below) {
    const name = html("span", {}, swatch(kernel.kind), kernel.name);
    return html(
      "button",
      { class: `link ${kernel.kind}`, onclick: () => this.onSelect(kernel) },
      html("div", { class: "row" }, name, html("span", {}, right)),
      below,
    );
  }

  overview(plan) {
    const shapes = (kernel) => [...kernel.inputs, ...kernel.outputs].map((v) => kernel.nodes[v.node]);
    const alike = groupBy(plan.kernels, (k) => `${k.source} ${shapes(k).map(typeOf)}`);
    const rows = [...alike.values()]
      .map((kernels) => ({ kernels, weight: sum(kernels, plan.weight) }))
      .sort((a, b) => b.weight - a.weight);
    const amount = plan.timed ? duration : bytes;
    this.fill(
      html("h1", {}, counted(plan.kernels.length, "kernel")),
      faint(plan.kernels.length ? "Click one for its details. Drag to pan, scroll to zoom."
        : "There is nothing to compute."),
      facts([
        plan.timed && ["Time", `${duration(plan.total)}, median of ${counted(plan.runs, "run")}`],
        ["Traffic", bytes(sum(plan.kernels, (kernel) => kernel.bytes))],
        ["Arithmetic", metric(sum(plan.kernels, (kernel) => kernel.flops), "FLOP")],
        ["Allocates", bytes(sum(plan.allocations, Number))],
        ["Distinct kernels", String(rows.length)],
      ]),
      html("h2", {}, plan.timed ? "Most time" : "Most traffic"),
      rows.slice(0, 20).map(({ kernels, weight }) =>
        this.link(
          kernels[0],
          `${kernels.length > 1 ? `${kernels.length} × ` : ""}${amount(weight / kernels.length)}`,
          faint(whereIs(kernels[0])),
          meter(weight / rows[0].weight),
        ),
      ),
    );
  }

  results(found) {
    this.fill(
      html("h1", {}, `${counted(found.length, "kernel")} found`),
      faint(found.length ? "Enter steps through them." : "Try an operation, a module or a line."),
      found.slice(0, LISTED).map((k) => this.link(k, `#${k.number}`, faint(whereIs(k)))),
      found.length > LISTED && faint(`and ${found.length - LISTED} more`),
    );
  }

  kernel(plan, kernel) {
    const { launch } = kernel;
    const workgroups = launch?.workgroups.filter((count, axis) => count > 1 || !axis).join(" × ");
    const neighbour = (other, earlier, later) => {
      const refusal = later.not_fused.find((entry) => entry.kernel === earlier.number);
      const reason = refusal?.reason ?? "no merge of the two was tried";
      return this.link(other, `#${other.number}`, faint(`Not fused: ${reason}`));
    };
    const section = (title, items) => items.length > 0 && [html("h2", {}, title), items];
    this.fill(
      html("h1", {}, swatch(kernel.kind), kernel.name),
      faint(`Kernel ${kernel.number} · ${whereIs(kernel)}`),
      facts([
        plan.timed && ["Time", `${duration(kernel.seconds)}, ${percent(kernel.seconds / (plan.total || 1))} of the plan`],
        ["Traffic", bytes(kernel.bytes), rate(kernel, kernel.bytes, plan.peaks?.bytes, "B/s", "a large copy")],
        ["Arithmetic", metric(kernel.flops, "FLOP"), rate(kernel, kernel.flops, peakFlops(plan, kernel), "FLOP/s", "a large matmul")],
        launch && ["Launch", `${workgroups} workgroup${workgroups === "1" ? "" : "s"} of ${counted(launch.threads, "thread")}`],
      ]),
      section("Python lines", kernel.quotes.map(({ line, text }) =>
        html("div", { class: "line", title: line.join(":") }, faint(placeOf(line)), html("code", {}, text)),
      )),
      html("h2", {}, "Fused operations"),
      html("div", { class: "operations" }, kernel.nodes.map((_, at) => operation(kernel, at))),
      section("Reads from", kernel.producers.map((other) => neighbour(other, other, kernel))),
      section("Read by", kernel.consumers.map((other) => neighbour(other, kernel, other))),
      html("h2", {}, "Source"),
      html("pre", {}, this.sources[kernel.source]),
    );
  }
}

const faint = (text) => html("p", { class: "faint" }, text);
const meter = (share) =>
  html("div", { class: "meter" }, html("div", { style: `width: ${Math.min(share, 1) * 100}%` }));
const whereIs = (kernel) => `${kernel.path || kernel.place}${kernel.gradient ? " (backward)" : ""}`;
const peakFlops = (plan, kernel) =>
  plan.peaks?.[kernel.dtype.endsWith("float16") ? "half_flops" : "flops"];

function facts(rows) {
  const pair = ([name, ...value]) => [html("dt", {}, name), html("dd", {}, value)];
  return html("dl", {}, rows.filter(Boolean).map(pair));
}

/** How fast a profiled kernel did its work, beside the best that the device was seen to do. */
function rate(kernel, work, peak, unit, yardstick) {
  if (!kernel.seconds || !work) return null;
  const speed = work / kernel.seconds;
  const share = peak && `${percent(speed / peak)} of ${yardstick} (${metric(peak, unit)})`;
  return [` at ${metric(speed, unit)}`, share && [meter(speed / peak), faint(share)]];
}

function operation(kernel, at) {
  const node = kernel.nodes[at];
  const input = kernel.inputs.find((entry) => entry.node === at);
  const written = kernel.outputs.some((entry) => entry.node === at);
  let text = `${node.op}${node.inputs.length ? `(${node.inputs.map((n) => `%${n}`).join(", ")})` : ""}`;
  if (input) text = input.producer === null ? "input" : `kernel ${input.producer}`;
  return html(
    "div",
    { class: written ? "row written" : "row", title: node.line ? placeOf(node.line) : "" },
    html("span", {}, `%${at} = ${node.value ?? text}${written ? " → stored" : ""}`),
    html("span", {}, typeOf(node)),
  );
}
