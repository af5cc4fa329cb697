// Sorts a plan's kernels into groups that fold: by pass, then by module, or else by Python line.

const KINDS = {
  attention: /^attention/,
  matmul: /^(matmul|conv)/,
  reduction: /^(sum|prod|max|min|sort|cumulative_.*)$/,
  indexing: /^(gather|scatter|update)$/,
  elementwise: /^/,
};
/** How many cards the first view may show. */
const FIRST_VIEW = 30;

/** Adds what the page derives from a plan: the links between kernels, and the tree. */
function prepare(plan) {
  const textOf = (line) => plan.lines[line.join(":")] ?? "";
  plan.kernels.forEach((kernel, number) => {
    const lines = groupBy(kernel.nodes.map((node) => node.line).filter(Boolean), String);
    const sources = new Set(kernel.inputs.map((input) => input.producer));
    sources.delete(null);
    Object.assign(kernel, {
      number,
      kernels: [kernel],
      kind: Object.keys(KINDS).find((kind) => kernel.nodes.some((n) => KINDS[kind].test(n.op))),
      path: kernel.module.map(([name]) => name).join("."),
      place: kernel.line ? placeOf(kernel.line) : "",
      quotes: [...lines.values()].map(([line]) => ({ line, text: textOf(line) })),
      producers: [...sources].map((at) => plan.kernels[at]),
      consumers: [],
    });
    for (const producer of kernel.producers) producer.consumers.push(kernel);
    kernel.words = [
      kernel.name,
      kernel.path,
      kernel.gradient ? "backward" : "",
      ...kernel.module.map(([, kind]) => kind),
      ...kernel.nodes.map((node) => `${node.op} ${typeOf(node)}`),
      ...kernel.quotes.map(({ line, text }) => `${placeOf(line)} ${text}`),
    ].join("\n").toLowerCase();
  });
  plan.timed = plan.kernels.some((kernel) => "seconds" in kernel);
  plan.weight = (kernel) => (plan.timed ? kernel.seconds : kernel.bytes);
  plan.total = sum(plan.kernels, plan.weight);

  const trains = plan.kernels.some((kernel) => kernel.gradient);
  const route = (kernel) => {
    const steps = kernel.module.map(([title, kind]) => ({ key: title, title, kind }));
    if (trains && (steps.length || kernel.gradient)) {
      const title = kernel.gradient ? "backward" : "forward";
      steps.unshift({ key: title, title, kind: "pass" });
    }
    if (!kernel.module.length && kernel.line) {
      const title = textOf(kernel.line) || kernel.place;
      steps.push({ key: String(kernel.line), title, kind: kernel.place, isLine: true });
    }
    return steps;
  };
  const routes = new Map(plan.kernels.map((kernel) => [kernel, route(kernel)]));
  plan.root = { kernels: plan.kernels, children: branches(plan.kernels, routes, 0), open: true };
  if (plan.root.children.length === 1 && plan.root.children[0].children) {
    plan.root.children = plan.root.children[0].children;
  }
  plan.groups = [];
  adopt(plan.root, plan.groups);
  foldForFirstView(plan);
}

function branches(kernels, routes, depth) {
  const parts = groupBy(kernels, (kernel) => routes.get(kernel)[depth]?.key ?? kernel);
  return [...parts.values()].map((members) => {
    if (members.length === 1) return members[0];
    const step = routes.get(members[0])[depth];
    const children = branches(members, routes, depth + 1);
    const [only] = children;
    if (children.length === 1) {
      const title = `${step.title}${step.kind === "pass" ? ": " : "."}${only.title}`;
      return { ...only, title, kind: step.kind === "pass" ? step.kind : only.kind };
    }
    const alike = children.every((child) => child.children && child.kind === only.kind);
    const repeats = alike && children.length > 2 && !only.isLine ? children.length : 0;
    const kind = repeats && step.kind !== "pass" ? `${repeats} × ${only.kind}` : step.kind;
    return { ...step, kind, repeats, children, kernels: members };
  });
}

function adopt(group, groups) {
  for (const child of group.children) {
    child.parent = group;
    if (!child.children) continue;
    if (/^\d+(\.|$)/.test(child.title) && group.title) {
      child.title = `${group.title.split(/[. ]/).pop()}.${child.title}`;
    }
    groups.push(child);
    adopt(child, groups);
  }
}

/** Opens a small plan wholly, and a large one from the top, as far as it stays readable. */
function foldForFirstView(plan) {
  const small = plan.kernels.length <= FIRST_VIEW;
  for (const group of plan.groups) group.open = small;
  let cards = plan.root.children.length;
  for (const group of small ? [] : plan.root.children) {
    const wanted = group.children && !group.repeats && !group.isLine;
    if (wanted && cards + group.children.length <= FIRST_VIEW) {
      group.open = true;
      cards += group.children.length - 1;
    }
  }
}

/** The groups around an item, innermost first. */
function ancestors(item) {
  const chain = [];
  while ((item = item.parent)) chain.push(item);
  return chain;
}

/** The card that stands for a kernel: itself, or the outermost folded group around it. */
const cardOf = (kernel) => ancestors(kernel).findLast((group) => !group.open) ?? kernel;
