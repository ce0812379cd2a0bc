// Try: the model's answers for pictures that are dropped on the page.

function triedCard(file, prediction) {
  const frame = box("picture");
  showBlob(frame, file);
  const lines = prediction.error ? line("notice bad", prediction.error) : prediction.top.map((each) => answer(each, true));
  const tag = prediction.unknown && make("span", { className: "tag" }, "Unknown: like no class");
  return box("card", frame, tag, box("text", lines, fileName(file.name)));
}

async function tryFiles(files) {
  if (!files.length) return;
  const form = new FormData();
  for (const file of files) form.append("files", file);
  showNotices("try-notices", []);
  byId("try-results").replaceChildren(busy(`Looking at ${plural(files.length, "picture")}…`));
  try {
    const { predictions, drift } = await ask("predict?top=3", form);
    showNotices("try-notices", [drift]);
    byId("try-results").replaceChildren(...predictions.map((each, index) => triedCard(files[index], each)));
  } catch (error) {
    byId("try-results").replaceChildren(empty("These pictures were not classified", error.message));
  }
}

byId("files").onchange = ({ target }) => {
  tryFiles([...target.files]);
  target.value = "";
};
document.ondragover = (event) => {
  event.preventDefault();
  byId("drop").classList.add("over");
};
document.ondragleave = () => byId("drop").classList.remove("over");
document.ondrop = (event) => {
  event.preventDefault();
  byId("drop").classList.remove("over");
  if (event.dataTransfer.files.length) location.hash = "try";
  tryFiles([...event.dataTransfer.files]);
};

views.try = { load() {}, update() {} };
