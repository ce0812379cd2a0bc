// Site: the model, how it does here, what waits, the privacy budget and the audit log.

const SCORED_ON = {
  test: "this site's test pictures",
  "held-out": "the pictures that this site keeps out of training",
  unlearnt: "the pictures here that the model has not learnt yet",
  all: "all pictures here. The model may have learnt them, so it will do worse on new ones",
};
const WAITING = {
  unlabelled: "In the inbox, for a label",
  new: "Labelled, and not learnt yet",
  corrected: "Corrected, and still under the old label in the model",
  erased: "Marked for erasure, and still in the model",
};
let siteShownAt = "";
const siteVersion = () => JSON.stringify([state.model, state.places, state.last]);
const panel = (title, ...children) => box("panel", make("h2", {}, title), ...children);
const cell = (className, ...children) => make("td", { className }, ...children);
const table = (rows) => box("scroll", make("table", {}, rows.map((cells) => make("tr", {}, cells))));

function accuracyPanel(accuracy) {
  if (!accuracy) {
    const isBusy = state.places.test.pending + state.places.train.pending;
    const why = state.has.data ? "This site has no pictures that the model has not learnt." : "Start can-flower app with --data FOLDER to measure it.";
    return panel("Accuracy here", isBusy ? line("busy", "Looking at the pictures…") : line("faint", why));
  }
  const sum = (key) => accuracy.classes.reduce((total, each) => total + each[key], 0);
  const rows = accuracy.classes.map(({ class: name, right, pictures }) => [
    cell("", name),
    cell("meter", bar(right / pictures)),
    cell("number", percent(right / pictures)),
    cell("number faint", `${right} of ${pictures}`),
  ]);
  const basis = `Of ${plural(sum("pictures"), "picture")}: ${SCORED_ON[accuracy.source]}.`;
  return panel("Accuracy here", line("figure", percent(sum("right") / sum("pictures"))), line("faint", basis), table(rows));
}

function waitingPanel(waiting) {
  const known = Object.keys(WAITING).filter((key) => waiting[key] !== null);
  const rows = known.map((key) => [cell("", WAITING[key]), cell("number", waiting[key].toLocaleString("en"))]);
  const advice = "The next extend follows these. Labels wait until their class has enough to hide any one picture.";
  return panel("What waits", line("faint", advice), table(rows));
}

function budgetPanel({ spent, allowed, delta }) {
  const limit = allowed ? `This site's policy allows ε = ${allowed}` : "This site's policy sets no limit";
  if (!(spent || allowed)) return panel("Privacy budget", line("faint", "No run has used differential privacy here, and the policy does not ask for it."));
  const basis = line("faint", `The most that any picture has cost. ${limit}, at δ = ${delta}.`);
  return panel("Privacy budget", line("figure", `ε = ${spent.toPrecision(3)}`), allowed && bar(spent / allowed), basis);
}

function auditPanel(entries) {
  const rows = entries.map(({ time, text, figures }) => [cell("time faint", date(time)), cell("", text, line("faint", figures))]);
  return panel("What has left this site, and what has come", rows.length ? table(rows) : line("faint", "Nothing yet."));
}

async function loadSite() {
  const version = siteVersion();
  const { accuracy, waiting, budget, audit } = await ask("page/site");
  const { classes, revision } = state.model;
  const about = line("faint", `${classes.length.toLocaleString("en")} classes · revision ${revision.slice(0, 12)}`);
  byId("panels").replaceChildren(
    box("column", panel("The model", line("figure", date(state.model.date)), about), accuracyPanel(accuracy)),
    box("column", waitingPanel(waiting), budget && budgetPanel(budget), audit && auditPanel(audit)),
  );
  const pending = state.places.test.pending + state.places.train.pending;
  showNotices("site-notices", [pending && `These figures lack ${plural(pending, "picture")} that the model has yet to look at.`, ...notesOn("test")]);
  siteShownAt = version;
}

views.site = {
  content: "panels",
  load: loadSite,
  async update() {
    if (siteShownAt !== siteVersion()) await loadSite();
  },
};
