// Review: the site's pictures whose labels the model doubts, beside examples of both classes.

const REVIEW_PAGE = 12;
const review = { count: REVIEW_PAGE, sortedAt: "", isPartial: false };
const reviewVersion = () => JSON.stringify([state.model.revision, state.places.train]);

function zoomable(id) {
  return Object.assign(picture(id), { onclick: () => enlarge(id) });
}

function side(title, { class: name, examples }) {
  const heading = make("p", { className: "name", title: name }, make("span", { className: "faint" }, `${title} `), make("strong", {}, name));
  return make("div", {}, heading, box("examples", examples.length ? examples.map(zoomable) : line("faint", state.places.train.pending ? "No clear example so far." : "This site has no clear example.")));
}

function reviewCase(entry) {
  const [own, rival] = entry.sides;
  const decide = async (kind, label, done) => {
    if (!(await send("page/decide", { kind, labels: { [entry.id]: label } }, done))) return;
    await attempt(() => loadReview(true));
  };
  const correct = (name) => decide("correct", name, `Changed the label to “${name}”.`);
  const button = (className, text, onclick) => make("button", { className, type: "button", onclick }, text);
  const other = make("input", { placeholder: "Another class", ariaLabel: "Another class", maxLength: 200 });
  other.setAttribute("list", "classes");
  const form = make(
    "form",
    { className: "row" },
    button("", `Keep “${own.class}”`, () => decide("keep", null, "Kept the label.")),
    button(entry.disagrees ? "primary" : "", `Change to “${rival.class}”`, () => correct(rival.class)),
    other,
    make("button", {}, "Set"),
    button("danger", "Erase", () => decide("erase", null, "The next extend takes it out of the model. Its file stays.")),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    if (other.value.trim()) correct(other.value.trim());
  };
  const figure = make("figure", {}, zoomable(entry.id), fileName(entry.file));
  const sides = [side("Labelled", own), side(entry.disagrees ? "Looks more like" : "Next likeliest", rival)];
  return make("div", { className: "case", entry }, figure, sides, form);
}

function emptyReview() {
  if (!state.has.data) return empty("There is no folder of labelled pictures", "Start can-flower app with --data FOLDER.");
  if (state.places.train.pending) return busy("Looking at the first pictures…");
  return empty("Nothing to review", "No picture of a class that the model knows is left to look at.");
}

// With `inPlace`, the cases on the screen keep their order.
async function loadReview(inPlace = false) {
  const version = reviewVersion();
  const { cases, disagreements, unseen } = await ask(`page/review?count=${review.count}`);
  const places = new Map(inPlace ? [...byId("cases").querySelectorAll(".case")].map((node, at) => [node.entry.id, [at, node]]) : []);
  const placed = cases.map((entry) => places.get(entry.id) ?? [Infinity, reviewCase(entry)]);
  const nodes = placed.sort(([one], [other]) => one - other || 0).map(([, node]) => node);
  byId("cases").replaceChildren(...(nodes.length ? nodes : [emptyReview()]));
  byId("review-summary").textContent = !unseen ? "" : disagreements
    ? `${plural(disagreements, "label")} may be wrong. After that come the ones that the model is least sure of.`
    : "No label looks wrong. These are the ones that the model is least sure of.";
  byId("more-cases").hidden = unseen <= review.count || review.count >= 50 * REVIEW_PAGE;
  Object.assign(review, { sortedAt: version, isPartial: cases.length < review.count });
  showReviewState();
}

function showReviewState() {
  showProgress("review-progress", "train");
  showNotices("review-notices", notesOn("train"));
  byId("review-again").hidden = review.sortedAt === reviewVersion();
}

byId("review-again").onclick = () => attempt(loadReview);
byId("more-cases").onclick = () => {
  review.count += REVIEW_PAGE;
  attempt(() => loadReview(true));
};

views.review = {
  content: "cases",
  load: loadReview,
  async update() {
    showReviewState();
    if (review.isPartial && review.sortedAt !== reviewVersion()) await loadReview();
  },
};
