// Choosing the view, following the site's state, the keyboard and undo.

const SECONDS_BETWEEN_LOOKS = 1.5;
const UNDONE = { label: "label", correct: "correction", keep: "kept label", erase: "erasure" };
const viewName = () => (Object.hasOwn(views, location.hash.slice(1)) ? location.hash.slice(1) : "try");
let loadedView = null;

// Run a view's step. If it fails, say so in the view's place, and load that anew at the next look.
async function attempt(step) {
  const view = byId(viewName());
  try {
    await step();
    view.querySelector(":scope > .failure")?.remove();
  } catch (error) {
    view.querySelector(":scope > .failure")?.remove();
    view.prepend(box("failure", empty("This view cannot be shown", error.message)));
    loadedView = null;
  }
}

async function fetchState() {
  const before = state;
  try {
    state = await ask("page/state");
  } catch (error) {
    Object.assign(byId("offline"), { textContent: error.message, hidden: false });
    return false;
  }
  byId("offline").hidden = true;
  byId("title").textContent = state.title;
  document.title = `${state.title} · can-flower`;
  if (!state.model) return true;
  const { model, places, last, classes } = state;
  if (before?.model && before.model.revision !== model.revision) toast("A new model has arrived.");
  byId("model").textContent = `Model of ${date(model.date)}`;
  Object.assign(byId("inbox-count"), { textContent: places.inbox.total.toLocaleString("en"), hidden: !places.inbox.total });
  Object.assign(byId("undo"), { textContent: last && `Undo ${plural(last.pictures, UNDONE[last.kind])}`, hidden: !last });
  if (JSON.stringify(before?.classes) !== JSON.stringify(classes)) {
    byId("classes").replaceChildren(...classes.map((value) => make("option", { value })));
  }
  return true;
}

async function show() {
  const name = viewName();
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  for (const each of Object.keys(views)) byId(each).hidden = each !== name || !state?.model;
  byId("waiting").hidden = Boolean(state?.model);
  if (state && !state.model) byId("waiting").replaceChildren(make("strong", {}, "No model yet"), "It arrives when a run has finished. Keep can-flower join running.");
  if (!state?.model) return;
  if (loadedView === name) return attempt(() => views[name].update());
  loadedView = name;
  if (views[name].content) byId(views[name].content).replaceChildren(busy("Loading…"));
  await attempt(() => views[name].load());
}

async function undo() {
  if (!state?.last) return;
  const done = `Undid ${plural(state.last.pictures, UNDONE[state.last.kind])}.`;
  if (await send("page/undo", { number: state.last.number }, done)) await attempt(() => views[viewName()].load());
}

async function follow() {
  if (!(document.hidden || deciding) && (await fetchState())) await show();
  setTimeout(follow, 1000 * SECONDS_BETWEEN_LOOKS);
}

document.onkeydown = (event) => {
  const isPress = ["Enter", " "].includes(event.key) && event.target.closest("button, a");
  if (event.ctrlKey || event.metaKey || event.altKey || isPress || event.target.matches("input") || byId("large").open) return;
  const act = event.key.toLowerCase() === "u" ? () => event.repeat || undo() : views[viewName()].key?.(event);
  if (!act) return;
  event.preventDefault();
  act();
};
byId("undo").onclick = undo;
byId("large").onclick = () => byId("large").close();
window.onhashchange = show;
follow();
