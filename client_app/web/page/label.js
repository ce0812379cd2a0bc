// Label: the inbox. A label is sent only for what a person has confirmed, just as it stood on the screen.

const INBOX_PAGE = 48;
const inbox = { onlyUnknown: false, drift: null, sortedAt: "", fetchedAt: "", current: null, loads: 0 };
const inboxCards = () => [...byId("inbox").querySelectorAll(".card")];
const isSelected = (card) => card.ariaSelected === "true";
const inboxVersion = () => JSON.stringify([state.model.revision, state.places.inbox]);

// The selected cards, or else the one that the keyboard is on.
function chosenCards() {
  const selected = inboxCards().filter(isSelected);
  return selected.length ? selected : inbox.current?.isConnected ? [inbox.current] : [];
}

function select(cards, wanted = !cards.every(isSelected)) {
  for (const card of cards) card.ariaSelected = String(wanted);
  showActions();
}

function selectUpTo(card) {
  const cards = inboxCards();
  const ends = [Math.max(0, cards.indexOf(inbox.current)), cards.indexOf(card)];
  select(cards.slice(Math.min(...ends), Math.max(...ends) + 1), true);
}

function moveTo(card, options) {
  if (!card) return;
  if (inbox.current) inbox.current.tabIndex = -1;
  inbox.current = card;
  card.tabIndex = 0;
  card.focus(options);
  showActions();
}

function inboxCard(entry) {
  const tag = entry.unknown && make("span", { className: "tag" }, "Unknown");
  const text = box("text", entry.top.map((each) => answer(each, false)), fileName(entry.file));
  const card = make("div", { className: "card", role: "option", ariaSelected: "false", tabIndex: -1, entry }, picture(entry.id), tag, text);
  card.onclick = (event) => {
    if (event.shiftKey) selectUpTo(card);
    else select([card]);
    moveTo(card);
  };
  card.ondblclick = () => enlarge(entry.id);
  return card;
}

function inboxGroup(entries) {
  const cards = entries.map(inboxCard);
  if (cards.length === 1) return cards[0];
  const all = make("button", {}, "Select them");
  all.onclick = () => {
    const left = cards.filter((card) => card.isConnected);
    select(left);
    moveTo(left[0]);
  };
  return box("group", box("row", make("strong", {}, "Alike, and like no class"), all), cards);
}

function showActions() {
  const cards = chosenCards();
  const typed = byId("class-name").value.trim();
  const isKnown = state.classes.some((name) => name.toLowerCase() === typed.toLowerCase());
  const suggested = [...new Set(cards.map((card) => card.entry.top[0].class))];
  byId("actions").hidden = !inboxCards().length;
  byId("chosen").textContent = plural(cards.length, "picture");
  byId("confirm").textContent = suggested.length === 1 ? `Confirm “${suggested[0]}”` : "Confirm each suggestion";
  byId("confirm").className = typed ? "" : "primary";
  byId("assign").className = typed ? "primary" : "";
  byId("confirm").disabled = !cards.length;
  byId("assign").textContent = !typed ? "Label" : isKnown ? `Label as “${typed}”` : `Start the class “${typed}”`;
  byId("assign").disabled = !(cards.length && typed);
}

function emptyInbox() {
  const { total, pending } = state.places.inbox;
  if (!state.has.inbox) return empty("There is no inbox", "Start can-flower app with --inbox FOLDER, and put new pictures there.");
  if (pending) return busy(inbox.onlyUnknown ? "No unknown picture so far…" : "Looking at the first pictures…");
  if (total && inbox.onlyUnknown) return empty("No picture is unknown", "Every picture in the inbox is like some class.");
  return empty("Nothing to label", "Pictures that you put in the inbox appear here.");
}

// Fetch the order anew. With `append`, the cards on the screen stay where they are.
async function loadInbox(append = false) {
  const [load, version] = [++inbox.loads, inboxVersion()];
  const { groups, unknown, drift } = await ask(`page/inbox?count=${INBOX_PAGE}&unknown=${inbox.onlyUnknown}`);
  if (load !== inbox.loads) return;
  const kept = new Set(append ? inboxCards().map((card) => card.entry.id) : []);
  if (!kept.size) {
    byId("inbox").replaceChildren();
    inbox.sortedAt = version;
  }
  const fresh = groups.map((entries) => entries.filter(({ id }) => !kept.has(id))).filter((entries) => entries.length);
  byId("inbox").append(...fresh.map(inboxGroup));
  if (!inboxCards().length) byId("inbox").append(emptyInbox());
  if (!inbox.current?.isConnected && document.activeElement !== byId("class-name")) moveTo(inboxCards()[0], { preventScroll: true });
  Object.assign(inbox, { drift, fetchedAt: version });
  byId("unknown").textContent = `Unknown (${unknown.toLocaleString("en")})`;
  showInboxState();
}

function showInboxState() {
  showProgress("label-progress", "inbox");
  showNotices("label-notices", [inbox.drift, ...notesOn("inbox")]);
  byId("sort-again").hidden = inbox.sortedAt === inboxVersion() || !inboxCards().length;
  showActions();
}

async function labelChosen(classOf) {
  const cards = chosenCards();
  const labels = Object.fromEntries(cards.map(({ entry }) => [entry.id, classOf(entry)]));
  const names = [...new Set(Object.values(labels))];
  if (!cards.length || !names.every(Boolean)) return;
  const done = `Labelled ${plural(cards.length, "picture")}${names.length === 1 ? ` as “${names[0]}”` : ""}.`;
  if (!(await send("page/decide", { kind: "label", labels }, done))) return;
  const place = inboxCards().indexOf(cards[0]);
  for (const card of cards) card.remove();
  for (const group of byId("inbox").querySelectorAll(".group:not(:has(.card))")) group.remove();
  byId("class-name").value = "";
  byId("class-name").blur();
  moveTo(inboxCards()[place] ?? inboxCards().at(-1));
  if (inboxCards().length < INBOX_PAGE / 2) await attempt(() => loadInbox(true));
}

// The card in the row above or below that is nearest to the current one.
function cardBeyond(direction) {
  const here = inbox.current.getBoundingClientRect();
  const placed = inboxCards().map((card) => [card, card.getBoundingClientRect()]);
  const distance = ([, { top, left }]) => 100 * Math.abs(top - here.top) + Math.abs(left - here.left);
  const beyond = placed.filter(([, { top }]) => direction * (top - here.top) > 5);
  return beyond.sort((one, other) => distance(one) - distance(other))[0]?.[0];
}

function inboxKey(event) {
  if (!inbox.current?.isConnected) return;
  const cards = inboxCards();
  const step = (card) => {
    if (card && event.shiftKey) selectUpTo(card);
    moveTo(card);
  };
  const suggestion = (rank) => () => event.repeat || labelChosen((entry) => entry.top[rank]?.class);
  return {
    arrowleft: () => step(cards[cards.indexOf(inbox.current) - 1]),
    arrowright: () => step(cards[cards.indexOf(inbox.current) + 1]),
    arrowup: () => step(cardBeyond(-1)),
    arrowdown: () => step(cardBeyond(1)),
    " ": () => select([inbox.current]),
    g: () => select([...(inbox.current.closest(".group")?.querySelectorAll(".card") ?? [inbox.current])]),
    a: () => select(cards),
    escape: () => select(cards, false),
    enter: suggestion(0),
    1: suggestion(0),
    2: suggestion(1),
    3: suggestion(2),
    c: () => byId("class-name").focus(),
    z: () => enlarge(inbox.current.entry.id),
  }[event.key.toLowerCase()];
}

for (const [id, onlyUnknown] of [["useful", false], ["unknown", true]]) {
  byId(id).onclick = () => {
    inbox.onlyUnknown = onlyUnknown;
    byId("useful").ariaPressed = String(!onlyUnknown);
    byId("unknown").ariaPressed = String(onlyUnknown);
    attempt(loadInbox);
  };
}
byId("sort-again").onclick = () => attempt(loadInbox);
byId("confirm").onclick = () => labelChosen((entry) => entry.top[0].class);
byId("class-name").oninput = showActions;
byId("class-name").onkeydown = ({ key }) => {
  if (key === "Escape") moveTo(inbox.current);
};
byId("actions").onsubmit = (event) => {
  event.preventDefault();
  labelChosen(() => byId("class-name").value.trim());
};

views.label = {
  content: "inbox",
  load: loadInbox,
  key: inboxKey,
  // Cards never move by themselves. While the page is not full, more are added.
  async update() {
    showInboxState();
    if (inbox.fetchedAt !== inboxVersion() && inboxCards().length < INBOX_PAGE / 2) await loadInbox(true);
  },
};
