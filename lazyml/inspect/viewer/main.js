// Joins the graph, the panel and the charts to the selection and the search.

const { plans, sources } = JSON.parse(byId("data").textContent);
const state = { plan: null, selected: null, found: null };
const graph = new Graph(select);
const panel = new Panel(sources, select);
const charts = new Charts(select);

function select(kernel) {
  state.selected = kernel;
  if (kernel) graph.reveal(kernel);
  graph.mark(kernel, state.found);
  charts.mark(kernel);
  if (kernel) panel.kernel(state.plan, kernel);
  else if (state.found) panel.results(state.found);
  else panel.overview(state.plan);
}

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (kernel) => words.every((word) => kernel.words.includes(word));
  state.found = words.length ? state.plan.kernels.filter(matches) : null;
  select(null);
}

function show(plan) {
  if (!plan.root) prepare(plan);
  state.plan = plan;
  replace(byId("summary"), `${plan.device} · ${plan.model}`);
  byId("fold").hidden = byId("unfold").hidden = !plan.groups.length;
  const kinds = Object.keys(KINDS).filter((kind) => plan.kernels.some((k) => k.kind === kind));
  replace(byId("legend"), kinds.map((kind) => html("span", {}, swatch(kind), kind)));
  charts.show(plan);
  graph.show(plan);
  search();
  if (plan.kernels.length === 1 && !state.found) select(plan.kernels[0]);
}

function refold(change) {
  change(state.plan);
  graph.draw();
  graph.fit(READABLE);
}

function start() {
  const cost = (plan) => sum(plan.kernels, (kernel) => kernel.seconds * plan.runs || 0);
  const size = plans.some(cost) ? cost : (plan) => plan.kernels.length;
  const largest = most(plans, size);
  const option = (plan, at) =>
    html("option", {}, `${plan.name ?? `plan ${at}`}: ${counted(plan.kernels.length, "kernel")}`);
  const choice = byId("plans");
  replace(choice, plans.map(option));
  choice.hidden = plans.length < 2;
  choice.selectedIndex = plans.findLastIndex((plan) => size(plan) === largest);
  choice.onchange = () => show(plans[choice.selectedIndex]);

  byId("fit").onclick = () => graph.fit();
  byId("fold").onclick = () => refold(foldForFirstView);
  byId("unfold").onclick = () => refold((plan) => plan.groups.forEach((g) => (g.open = true)));
  byId("search").oninput = search;
  byId("search").onkeydown = ({ key }) => {
    const { found, selected } = state;
    if (key === "Enter" && found?.length) select(found[(found.indexOf(selected) + 1) % found.length]);
  };
  addEventListener("keydown", ({ key }) => key === "Escape" && select(null));
  choice.onchange();
}

if (plans.length) start();
else panel.fill(html("h1", {}, "No kernel ran"));
