"use strict";
// What the views share. Every name reaches the page as a text node, and never as HTML.

const token = new URLSearchParams(location.search).get("token") ?? "";
const byId = (id) => document.getElementById(id);
const views = {};
let state = null;
let deciding = false;
let toastTimer;

function make(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter(Boolean));
  return node;
}

const box = (className, ...children) => make("div", { className }, ...children);
const line = (className, text) => make("p", { className }, text);
const empty = (title, text) => box("empty", make("strong", {}, title), text);
const busy = (text) => box("empty", line("busy", text));
const percent = (fraction) => `${Math.round(100 * fraction)}%`;
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const date = (time) => new Date(time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });

async function request(route, body) {
  const headers = { authorization: `Bearer ${token}` };
  if (body && !(body instanceof FormData)) {
    headers["content-type"] = "application/json";
    body = JSON.stringify(body);
  }
  const answer = await fetch(route, { method: body ? "POST" : "GET", headers, body }).catch(() => {
    throw new Error("The app does not answer. Is can-flower app still running?");
  });
  if (answer.ok) return answer;
  if (answer.status === 401) throw new Error("The app has been started again. Open the address that it has printed.");
  const { detail } = await answer.json().catch(() => ({}));
  throw new Error(typeof detail === "string" ? detail : `The app has failed (HTTP ${answer.status}).`);
}

const ask = async (route, body) => (await request(route, body)).json();

function toast(text, isBad = false) {
  Object.assign(byId("toast"), { textContent: text, hidden: false, className: isBad ? "bad" : "" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (byId("toast").hidden = true), 2500 + 50 * text.length + 4000 * isBad);
}

function showNotices(id, texts) {
  byId(id).replaceChildren(...texts.filter(Boolean).map((text) => line("notice", text)));
}

// The notes on a place's folder, and its files that cannot be read.
function notesOn(place) {
  const { unreadable, faults } = state.places[place];
  return [...state.notes, unreadable && `${plural(unreadable, "file")} cannot be read: ${faults}`];
}

function showProgress(id, place) {
  const { total, pending } = state.places[place];
  const text = `The model has looked at ${(total - pending).toLocaleString("en")} of ${total.toLocaleString("en")}`;
  byId(id).replaceChildren(...(pending ? [text, make("progress", { max: total, value: total - pending })] : []));
}

function showBlob(frame, blob) {
  const image = make("img", { alt: "", src: URL.createObjectURL(blob) });
  image.onload = () => URL.revokeObjectURL(image.src);
  image.onerror = () => frame.replaceChildren("No preview");
  frame.replaceChildren(image);
}

// A picture is fetched only when it comes near the screen.
const nearScreen = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      nearScreen.unobserve(target);
      request(target.dataset.route)
        .then(async (answer) => showBlob(target, await answer.blob()))
        .catch(() => target.replaceChildren("No preview"));
    }
  },
  { rootMargin: "400px" },
);

function picture(id, side = 320) {
  const frame = box("picture");
  frame.dataset.route = `page/pictures/${id}?side=${side}`;
  nearScreen.observe(frame);
  return frame;
}

function enlarge(id) {
  byId("large").replaceChildren(picture(id, 1400));
  byId("large").showModal();
}

function bar(fraction) {
  const filled = make("i");
  filled.style.width = percent(fraction);
  return box("bar", filled);
}

function answer(likely, withBar) {
  const name = make("span", { className: "name", title: likely.class }, likely.class);
  return box("answer", name, make("span", {}, percent(likely.probability)), withBar && bar(likely.probability));
}

const fileName = (name) => make("p", { className: "file", title: name }, name);

// Send one decision or undo at a time, and return whether it was carried out.
async function send(route, body, done) {
  if (deciding) return false;
  deciding = true;
  try {
    const { warnings } = await ask(route, body);
    toast([done, ...warnings].join(" "));
    return true;
  } catch (error) {
    toast(`Nothing was changed. ${error.message}`, true);
    return false;
  } finally {
    await fetchState();
    deciding = false;
  }
}
