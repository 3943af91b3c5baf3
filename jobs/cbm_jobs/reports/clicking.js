// Lets a person click the parts in some training images, and saves the table that `cbm pack --parts` reads.
// An image's `clicks` map a part to its points, as fractions of the picture. A hidden part has an empty list.

{
  const task = JSON.parse(byId("clicking").textContent);
  const STORAGE_KEY = `cbm-report parts ${task.key}`;
  const CURSOR_STEP = 0.02;
  let parts = task.parts;
  let image = task.images[0];
  let part; // the part that the next click places
  let cursor = [0.5, 0.5]; // for the keyboard
  let lastGone; // a name that was just deleted. The next new name takes over its clicks
  let areClicksKept = true;

  const isFinished = (one) => parts.length > 0 && parts.every((name) => one.clicks.has(name));
  const hasPoints = (one) => parts.some((name) => one.clicks.get(name)?.length);

  function restore() {
    let stored = null;
    try {
      stored = JSON.parse(localStorage.getItem(STORAGE_KEY));
    } catch {
      areClicksKept = false;
    }
    parts = stored?.parts ?? parts;
    task.images.forEach((one, at) => (one.clicks = new Map(stored?.clicks[at] ?? one.clicks)));
  }

  function store() {
    try {
      localStorage.setItem(STORAGE_KEY, JSON.stringify({ parts, clicks: task.images.map((one) => [...one.clicks]) }));
    } catch {
      areClicksKept = false;
    }
  }

  function renamePart(before, after) {
    for (const one of task.images.filter(({ clicks }) => clicks.has(before) && !clicks.has(after))) {
      one.clicks.set(after, one.clicks.get(before));
      one.clicks.delete(before);
    }
  }

  // Choose an image and one of its parts. By default that is its first part that has no answer yet.
  function choose(chosenImage, chosenPart = parts.find((name) => !chosenImage.clicks.has(name))) {
    image = chosenImage;
    part = chosenPart;
    show();
  }

  // Give the current part these points, and go on to the next part, or else to the next unfinished image.
  function answer(points) {
    if (part === undefined) return;
    lastGone = undefined;
    const wasFinished = isFinished(image);
    image.clicks.set(part, points);
    store();
    const next = task.images.find((one) => !isFinished(one));
    choose(isFinished(image) && !wasFinished && next ? next : image);
  }

  function show() {
    const finished = task.images.filter((one) => isFinished(one) && hasPoints(one)).length;
    Object.assign(byId("click-picture"), { src: image.picture, alt: image.name });
    byId("click-marks").replaceChildren(
      ...parts.flatMap((name) => (image.clicks.get(name) ?? []).map((point) => markAt(point, name, name === part ? "" : "unnamed"))),
      markAt(cursor, "", "cursor"),
    );
    for (const button of byId("click-parts").children) {
      const points = image.clicks.get(button.dataset.part);
      button.ariaPressed = button.dataset.part === part;
      button.querySelector("b").textContent = points ? ` ${points.length ? "✓" : "hidden"}` : "";
    }
    for (const one of task.images) {
      one.thumbnail.ariaPressed = one === image;
      one.thumbnail.className = isFinished(one) ? "answered" : "";
    }
    let prompt = `Click the ${part}.`;
    if (part === undefined) prompt = parts.length ? "This image is done. To move a part, choose it." : "Name the parts first.";
    byId("click-prompt").textContent = prompt;
    byId("click-hidden").disabled = part === undefined;
    byId("click-save").disabled = finished < task.fewest;
    byId("click-tally").textContent =
      `${finished} of ${task.images.length} images are done. Only finished images are saved. You need at least ${task.fewest}.` +
      (areClicksKept ? "" : " Here the browser cannot keep them through a reload.");
  }

  function showParts() {
    const button = (name) => {
      const node = element("button", { onclick: () => choose(image, name) }, name, element("b"));
      node.dataset.part = name;
      return node;
    };
    byId("click-parts").replaceChildren(...parts.map(button));
    choose(isFinished(image) ? (task.images.find((one) => !isFinished(one)) ?? image) : image);
  }

  // Return the finished images' clicks as CSV. A hidden part has no row. With a size of 1, x and y are fractions.
  function asCsv() {
    const rows = task.images
      .filter(isFinished)
      .flatMap((one) => parts.flatMap((name) => one.clicks.get(name).map((point) => [one.name, name, ...point, 1, 1])));
    return csvText([["image", "part", "x", "y", "width", "height"], ...rows], task.formula);
  }

  restore();
  for (const one of task.images) {
    const picture = element("img", { src: one.picture, alt: "" });
    one.thumbnail = element("button", { title: one.name, ariaLabel: one.name, onclick: () => choose(one) }, picture);
    byId("click-gallery").append(one.thumbnail);
  }
  enableArrowKeys(byId("click-gallery"));
  byId("click-names").value = parts.join(", ");
  byId("click-names").oninput = ({ target }) => {
    const names = target.value.split(",").map((name) => name.trim());
    const typed = [...new Set(names.filter(Boolean))].slice(0, task.mostParts);
    const [gone, added] = [parts.filter((name) => !typed.includes(name)), typed.filter((name) => !parts.includes(name))];
    if (gone.length === 1) lastGone = gone[0];
    if (added.length === 1 && lastGone !== undefined) renamePart(lastGone, added[0]);
    if (added.length) lastGone = undefined;
    parts = typed;
    store();
    showParts();
  };
  byId("click-names").onblur = () => (lastGone = undefined);
  const inside = (fraction) => Number(Math.min(Math.max(fraction, 0), 1).toFixed(4));
  byId("click-frame").onclick = ({ clientX, clientY, detail }) => {
    if (detail > 1) return; // a double click must not place the next part too
    const box = byId("click-picture").getBoundingClientRect();
    answer([[(clientX - box.left) / box.width, (clientY - box.top) / box.height].map(inside)]);
  };
  byId("click-frame").onkeydown = (event) => {
    const step = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    if (!step && event.key !== "Enter") return;
    event.preventDefault();
    if (!step) return answer([cursor]);
    cursor = cursor.map((fraction, axis) => inside(fraction + CURSOR_STEP * step[axis]));
    show();
  };
  byId("click-hidden").onclick = () => answer([]);
  byId("click-save").onclick = () => {
    download("parts.csv", asCsv());
    byId("click-saved").hidden = false;
    byId("click-csv").value = asCsv();
  };
  showParts();
}
